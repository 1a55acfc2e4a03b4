# The max-change caps of Kaldi's nnet3 trainer, on plain SGD without natural gradient.
# In nnet3, momentum does not raise the effective learning rate. Set optim.dampening equal to optim.momentum to get
# the same from the second step on.
_target_: asr.optim.SgdMaxChange
lr: 1e-3
loss_per: sum
momentum: 0.0
cap_momentum: false
layers: module
max_change_per_layer: 0.75
max_change: 2.0
groups:
  output:
    match: "*output.*"
    max_change_per_layer: 1.5
