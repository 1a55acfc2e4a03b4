# The same SGD as optim=max_change, with gradient clipping in place of its caps.
defaults:
  - sgd
  - _self_

max_grad_norm: 1.0
