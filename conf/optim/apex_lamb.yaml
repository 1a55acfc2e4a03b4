# The defaults of apex's FusedLAMB, which include clipping the gradient's norm at 1.
_target_: asr.optim.Lamb
lr: 1e-3
betas: [0.9, 0.999]
eps: 1e-6
weight_decay: 0.01
bias_correction: true
trust_without_decay: false
max_grad_norm: 1.0
