# ONNX Runtime's Adam, as it behaves when it is given the gradient's norm to clip by.
# For its weight decay mode 1, set optim.weight_decay_mode=after_update.
_target_: asr.optim.Adam
lr: 1e-3
betas: [0.9, 0.999]
eps: 1e-8
weight_decay: 0.0
bias_correction: true
weight_decay_mode: decoupled
max_grad_norm: 1.0
