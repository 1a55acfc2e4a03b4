# @package _global_
# LF-MMI on letters for five hours of LibriSpeech, with no text but the transcripts. Results: docs/results.md.
defaults:
  - /base
  - override /corpus: mini_librispeech
  - override /features: fbank40
  - override /model: chain_medium
  - override /loss: lfmmi
  - override /decode: graph
  - _self_

lang:
  phone_order: 3

train:
  epochs: 16
  global_batch: 8
  validate_epochs: 4

# Those of an4/rnnt; not tuned on this corpus.
tuned:
  adam: 3e-3
  lamb: 1e-2
  max_change: 0.2
  max_change_decay: 1e-3
