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
  frequency_warp: 0.12
  frequency_mask_share: 0.1
  time_mask_frames: 6  # a longer mask can hide a whole spelled letter, which no context gives away

lang:
  min_count: 50
  phone_order: 2

train:
  epochs: 70
  global_batch: 8
  validate_epochs: 5

# Those of an4/rnnt; not tuned for this model.
tuned:
  adam: 3e-3
  lamb: 1e-2
  max_change: 0.2
  max_change_decay: 1e-3
