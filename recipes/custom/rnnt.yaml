# @package _global_
# A transducer for your own data, which sherpa-onnx can run.
# The settings marked `auto` are chosen from the data, as docs/own-data.md describes.
# The learning rates are those of conf/base.yaml, and have not been tuned for this recipe.
defaults:
  - /base
  - override /corpus: custom
  - override /features: fbank80
  - override /units: auto
  - override /model: tdnnf_auto
  - override /decode: beam
  - _self_

features:
  train_from: auto

augment:
  time_mask_frames: 6  # a longer mask can hide a whole short word, which no context gives away

loss:
  ramp: 0.2

train:
  little_data: auto
  epochs: auto
  batch_seconds: auto
  validate_epochs: auto
  max_seconds: auto
  min_seconds: 0.07  # a shorter clip gives a transducer no frame
  workers: auto

# These caps suit an4/rnnt. See docs/optimizers.md for how to fit them to your data.
tuned:
  max_change_layer_cap: 0.22
  max_change_model_cap: 0.53
