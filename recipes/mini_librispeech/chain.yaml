# @package _global_
# Kaldi's protocol for Mini LibriSpeech: all five hours, OpenSLR's lexicon and language models, and dev-clean-2.
# Its results are in docs/mini-librispeech.md.
defaults:
  - /base
  - override /corpus: mini_librispeech
  - override /features: fbank40
  - override /model: chain_large
  - override /loss: lfmmi
  - override /optim: muon
  - override /decode: graph
  - _self_

# As in Kaldi's table, the LM weight is chosen on the set that is reported. For an untouched set, name another dev.
corpus:
  dev: dev-clean-2
  test: dev-clean-2

model:
  channels: 16
  dilations: [1, 1, 1, 1, 2, 2, 2, 2, 3, 3]
  dropout: 0.15
  dropout_start: 0.1
  dropout_peak: 0.4

augment:
  frequency_warp: 0.1
  frequency_mask_share: 0.2
  time_masks: 6

lang:
  phone_order: 3

lm:
  order: 4  # for lm.corpus

train:
  epochs: 24
  global_batch: 8
  buckets: 20
  validate_epochs: 6
  ema_decay: 0.998

optim:
  weight_decay: 0.1

tuned:
  muon: 2.5e-3
