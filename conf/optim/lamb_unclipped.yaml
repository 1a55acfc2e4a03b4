# LAMB without gradient clipping, which MLPerf's rules also allow.
defaults:
  - lamb
  - _self_

max_grad_norm: inf
