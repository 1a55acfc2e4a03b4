# @package _global_
# A small TDNN-F with CTC for AN4.
defaults:
  - /base
  - override /corpus: an4
  - override /features: fbank40
  - override /units: word
  - override /model: ctc
  - override /encoder: tdnnf
  - override /loss: ctc
  - override /optim: muon
  - override /decode: greedy
  - _self_

features:
  train_from: cache

augment:
  frequency_warp: 0.12
  frequency_mask_share: 0.1
  time_mask_frames: 6  # a longer mask can hide a whole spelled letter, which no context gives away

train:
  epochs: 24
  global_batch: 8
  validate_epochs: 4

tuned:
  muon: 2.5e-3
