# SGD with momentum and Kaldi's max-change, which caps the change of each layer and of the whole model in a step.
# The recipe supplies the learning rate and the weight decay.
_target_: asr.optim.SgdMaxChange
lr: ${tuned.max_change}
momentum: 0.9
weight_decay: ${tuned.max_change_decay}
max_change_per_layer: 0.75
max_change: 1.5
