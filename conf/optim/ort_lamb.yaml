# ONNX Runtime's LAMB, as its Python configuration sets it up: without bias correction, and with the trust ratio
# applied even to parameters that have no weight decay.
_target_: asr.optim.Lamb
lr: 1e-3
betas: [0.9, 0.999]
eps: 1e-6
weight_decay: 0.0
bias_correction: false
trust_without_decay: true
max_grad_norm: 1.0
