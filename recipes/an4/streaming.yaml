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
  time_mask_frames: 6  # a longer mask can hide a whole spelled letter, which no context gives away

encoder:
  channels: 16
  dropout: 0.15
  mean_of_each_bin: false  # all speakers had the same microphone

loss:
  ctc_units: phones
  intermediate_weight: 0.3

train:
  epochs: 60
  global_batch: 8
  validate_epochs: 10

decode:
  blank_penalty: 0.5  # without it, dev has several times as many deletions as insertions

tuned:
  muon: 2.5e-3
  muon_weight_decay: 0.1
