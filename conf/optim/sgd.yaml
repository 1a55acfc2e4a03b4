# The same SGD as optim=max_change, without its caps.
defaults:
  - max_change
  - _self_

lr: ${tuned.sgd}
max_change_per_layer: inf
max_change: inf
