# @package _global_
# A Conformer transducer for your own data, which sherpa-onnx can run. See docs/conformer.md.
# The settings marked `auto` are chosen from the data, as docs/own-data.md describes.
defaults:
  - /base
  - override /corpus: custom
  - override /features: fbank80
  - override /units: auto
  - override /model: transducer
  - override /encoder: conformer_auto
  - override /optim: muon
  - override /decode: beam
  - _self_

features:
  train_from: auto

augment:
  time_masks: 4
  time_mask_frames: 6  # a longer mask can hide a whole short word, which no context gives away

model:
  embedding: auto
  joint_width: auto
  predictor_masking: auto

loss:
  ramp: 0.2
  intermediate_weight: 0.3

train:
  epochs: auto
  batch_seconds: auto
  validate_epochs: auto
  max_seconds: auto
  workers: auto

# These are the learning rates of mini_librispeech/conformer.
tuned:
  adam: 1.5e-3
  muon: 3e-3
