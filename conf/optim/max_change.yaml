# SGD with momentum and Kaldi's max-change, which caps the change of each layer and of the whole model in a step.
# The recipe supplies the learning rate, the weight decay and both caps.
_target_: asr.optim.SgdMaxChange
lr: ${tuned.max_change_lr}
momentum: 0.9
weight_decay: ${tuned.max_change_weight_decay}
max_change_per_layer: ${tuned.max_change_layer_cap}
max_change: ${tuned.max_change_model_cap}
