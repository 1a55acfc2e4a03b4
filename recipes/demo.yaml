# @package _global_
# Synthetic spoken commands that ship with the code. Results: docs/results.md.
defaults:
  - /base
  - override /corpus: demo
  - override /features: fbank80
  - override /units: word
  - override /model: tdnnf_tiny
  - _self_

features:
  train_from: cache

loss:
  ramp: 0.4  # without it, SGD can settle on guessing words at the utterance's edges

train:
  epochs: 48
  batch_seconds: 20
  validate_epochs: 4

tuned:
  adam: 6e-3
  lamb: 1e-2
  max_change: 0.5
  max_change_decay: 2e-4
