# The max-change caps of Kaldi's nnet3 trainer and the l2 of its flat-start TDNN-F, on SGD without natural gradient.
# In nnet3, momentum does not raise the effective learning rate. To get the same, multiply optim.lr by 1 - momentum.
# nnet3 constrains each matrix in one step of 4, at random. model.constraint_period=4 gives a chain model as many.
_target_: asr.optim.SgdMaxChange
lr: 1e-3
loss_per: sum
momentum: 0.0
l2: 0.01
cap_momentum: false
layers: module
max_change_per_layer: 0.75
max_change: 2.0
groups:
  output:
    match: "*output.*"
    l2: 0.005
    max_change_per_layer: 1.5
