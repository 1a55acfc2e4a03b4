# ONNX Runtime's Adam, given the gradient's norm. Its mode 1 is weight_decay_mode=after_update.
_target_: asr.optim.Adam
lr: 1e-3
betas: [0.9, 0.999]
eps: 1e-8
weight_decay: 0.0
bias_correction: true
weight_decay_mode: decoupled
max_grad_norm: 1.0
