# The caps of Kaldi's nnet3 trainer, on plain SGD: there is no natural gradient here.
# nnet3's momentum does not raise the rate; dampening equal to momentum gives that, but for the first step.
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
