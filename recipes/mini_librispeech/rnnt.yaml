# @package _global_
# A transducer on short word pieces for five hours of LibriSpeech. Its results are in docs/results.md.
# The learning rates are those of conf/base.yaml, and have not been tuned for this recipe.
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

tuned:
  max_change_layer_cap: 0.16
  max_change_model_cap: 0.36
