# @package _global_
# LF-MMI on letters for five hours of LibriSpeech, with no text but the transcripts. Its results are in docs/results.md.
# The learning rates are those of conf/base.yaml, and have not been tuned for this recipe.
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

tuned:
  max_change_layer_cap: 0.068
  max_change_model_cap: 0.13
