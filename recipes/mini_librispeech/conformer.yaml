# @package _global_
# A Conformer transducer for five hours of LibriSpeech, sized for three hours on one CPU core. See docs/conformer.md.
defaults:
  - /base
  - override /corpus: mini_librispeech
  - override /features: fbank40
  - override /units: sentencepiece
  - override /model: transducer
  - override /encoder: conformer
  - override /optim: muon
  - override /decode: beam
  - _self_

corpus:
  dev: dev-clean-2

units:
  pieces: 64

augment:
  frequency_mask_share: 0.2
  time_masks: 8

model:
  embedding: 64
  joint_width: 64  # on a CPU, the time of the transducer loss grows in proportion to this
  predictor_masking: 0.2

loss:
  ramp: 0.1
  intermediate_weight: 0.3

train:
  epochs: 50
  global_batch: 8
  buckets: 20
  validate_epochs: 5

decode:
  beam: 8

tuned:
  adam: 1.5e-3
  muon: 3e-3
