# Kaldi's whole optimizer: SGD on the summed loss, with natural gradient, max-change and l2.
# The recipe supplies the learning rate and the ranks.
_target_: asr.optim.NaturalGradientSgd
lr: ${tuned.natural_gradient}
rank_in: ${tuned.natural_gradient_rank_in}
rank_out: ${tuned.natural_gradient_rank_out}
loss_per: sum
momentum: 0.0
l2: 0.01
layers: module
max_change_per_layer: 0.75
max_change: 2.0
groups:
  output:
    match: "*output.*"
    l2: 0.005
    max_change_per_layer: 1.5
