# @package _global_
# A transducer on short word pieces for five hours of LibriSpeech. Results: docs/results.md.
defaults:
  - /base
  - override /corpus: mini_librispeech
  - override /features: fbank80
  - override /units: sentencepiece
  - override /model: tdnnf_medium
  - override /decode: beam
  - _self_

units:
  pieces: 64

augment:
  time_masks: 6

loss:
  ramp: 0.2

train:
  epochs: 30
  global_batch: 16
  validate_epochs: 5

# Only Adam's is tuned on this corpus; the others are those of an4/rnnt.
tuned:
  adam: 3e-3
  lamb: 1e-2
  max_change: 0.2
  max_change_decay: 1e-3
