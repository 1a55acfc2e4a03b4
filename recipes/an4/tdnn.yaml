# @package _global_
# A small TDNN-F with LF-MMI for AN4. Its results are in docs/results.md.
# Its learning rates and caps were chosen on dev; see docs/results.md.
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

tuned:
  adam: 3e-3
  lamb: 2e-2
  muon: 2.5e-3
  scaled_adam: 0.045
  natural_gradient: 2e-3
  natural_gradient_rank_in: 10  # Kaldi's 20 and 80 suit wider layers, and make a step a tenth slower here
  natural_gradient_rank_out: 20
  max_change_lr: 0.2
  max_change_layer_cap: 0.075
  max_change_model_cap: 0.15
  sgd: 0.05
