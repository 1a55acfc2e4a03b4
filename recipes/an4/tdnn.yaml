# @package _global_
# A small TDNN-F with LF-MMI for AN4. Its results are in docs/results.md.
# The learning rates are those of conf/base.yaml, and have not been tuned for this recipe.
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
