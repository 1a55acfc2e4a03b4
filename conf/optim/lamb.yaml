# LAMB, with the gradient's norm clipped at 1. The recipe supplies the learning rate.
_target_: asr.optim.Lamb
lr: ${tuned.lamb}
weight_decay: 0.01
max_grad_norm: 1.0
