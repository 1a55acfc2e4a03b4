# @package _global_
# A tiny transducer on the synthetic spoken commands that ship with the code. Its results are in docs/results.md.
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
  ramp: 0.4  # without ramping the transducer's loss up, SGD can settle on guessing words at the utterance's edges

train:
  epochs: 48
  batch_seconds: 20
  validate_epochs: 4

tuned:
  adam: 6e-3
  lamb: 1e-2
  max_change_lr: 0.5
  max_change_weight_decay: 2e-4
  max_change_layer_cap: 0.18
  max_change_model_cap: 0.42
