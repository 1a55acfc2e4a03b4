# Adam with decoupled weight decay. The recipe supplies the learning rate.
_target_: asr.optim.Adam
lr: ${tuned.adam}
betas: [0.9, 0.98]
weight_decay: 0.05
