# apex's FusedLAMB with its defaults, the clip at 1 included.
_target_: asr.optim.Lamb
lr: 1e-3
betas: [0.9, 0.999]
eps: 1e-6
weight_decay: 0.01
bias_correction: true
trust_without_decay: false
max_grad_norm: 1.0
