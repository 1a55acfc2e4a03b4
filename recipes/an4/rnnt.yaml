# @package _global_
# A word-level transducer for AN4. Its results are in docs/results.md.
defaults:
  - /base
  - override /corpus: an4
  - override /features: fbank40
  - override /units: word
  - override /model: tdnnf_small
  - override /decode: beam
  - _self_

features:
  train_from: cache

augment:
  time_masks: 0  # a mask can hide a whole spelled letter, which no context gives away

loss:
  ctc_units: phones

train:
  epochs: 90
  global_batch: 8
  validate_epochs: 5

tuned:
  adam: 3e-3
  lamb: 1e-2
  max_change_lr: 0.2
  max_change_weight_decay: 1e-3
  max_change_layer_cap: 0.22
  max_change_model_cap: 0.53
