# @package _global_
# A word-level transducer for AN4 that answers while the audio arrives. Its results are in docs/streaming.md.
defaults:
  - /base
  - override /corpus: an4
  - override /features: fbank40
  - override /units: word
  - override /model: transducer
  - override /encoder: tdnnf_streaming
  - override /optim: muon
  - override /decode: beam
  - _self_

features:
  train_from: cache

augment:
  frequency_warp: 0.12
  frequency_mask_share: 0.1
  time_masks: 0  # a mask can hide a whole spelled letter, which no context gives away

encoder:
  channels: 16

loss:
  ctc_units: phones

optim:
  weight_decay: 0.1

train:
  epochs: 25
  global_batch: 8
  validate_epochs: 5

tuned:
  muon: 3e-3
