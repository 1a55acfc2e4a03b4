_target_: asr.optim.SgdMaxChange
lr: ${tuned.max_change}
momentum: 0.9
weight_decay: ${tuned.max_change_decay}
max_change_per_layer: 0.75
max_change: 1.5
