# @package _global_
# A transducer on short word pieces for five hours of LibriSpeech. Results: docs/results.md.
defaults:
  - /base
  - override /corpus: mini_librispeech
  - override /features: fbank40
  - override /units: sentencepiece
  - override /model: tdnnf_medium
  - override /decode: beam
  - _self_

units:
  pieces: 64

loss:
  ramp: 0.2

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
