# @package _global_
# A small TDNN-F with CTC on whole words for AN4, decoded with a trigram. Its results are in docs/results.md.
defaults:
  - /base
  - override /corpus: an4
  - override /features: fbank40
  - override /units: word
  - override /model: ctc
  - override /encoder: tdnnf
  - override /loss: ctc
  - override /optim: muon
  - override /decode: graph
  - _self_

features:
  train_from: cache

augment:
  frequency_warp: 0.12
  frequency_mask_share: 0.1
  time_mask_frames: 6  # a longer mask can hide a whole spelled letter, which no context gives away

encoder:
  dropout: 0.2

loss:
  intermediate_weight: 0.3

train:
  epochs: 60
  global_batch: 8
  validate_epochs: 10

decode:
  graph_blank_penalty: 5  # without it, most errors on dev are deletions
  graph_beam: 20
  lattice_beam: 12
  lm_weights: [5, 6, 7, 8, 9, 10, 11, 12, 13, 14]

tuned:
  muon: 2.5e-3
  muon_weight_decay: 0.1
