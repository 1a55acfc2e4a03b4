# @package _global_
# A small TDNN-F with LF-MMI for AN4. Results: docs/results.md.
defaults:
  - /base
  - override /corpus: an4
  - override /features: fbank40
  - override /model: chain_small
  - override /loss: lfmmi
  - override /decode: graph
  - _self_

augment:
  time_masks: 0  # a mask can hide a whole spelled letter, which no context gives away

lang:
  context: monophone

train:
  epochs: 60
  global_batch: 8
  validate_epochs: 5

tuned:
  adam: 3e-3
  lamb: 1e-2
  max_change: 0.2
  max_change_decay: 1e-3
