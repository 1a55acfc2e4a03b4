# @package _global_
# LF-MMI on letters for five hours of LibriSpeech, with no text but the transcripts. Results: docs/results.md.
defaults:
  - /base
  - override /corpus: mini_librispeech
  - override /features: fbank80
  - override /model: chain_medium
  - override /loss: lfmmi
  - override /decode: graph
  - _self_

augment:
  time_masks: 6

lang:
  extra_histories: 500

train:
  epochs: 30
  global_batch: 16
  validate_epochs: 5

# Only Adam's is tuned on this corpus; the others are those of an4/tdnn.
tuned:
  adam: 3e-3
  lamb: 1e-2
  max_change: 0.2
  max_change_decay: 1e-3
