# @package _global_
# A TDNN-F chain model for your own data, trained with LF-MMI. It needs no lexicon.
# The settings marked `auto` are chosen from the data, as docs/own-data.md describes.
# The learning rates are those of conf/base.yaml, and have not been tuned for this recipe.
defaults:
  - /base
  - override /corpus: custom
  - override /features: fbank40
  - override /model: chain_auto
  - override /loss: lfmmi
  - override /decode: graph
  - _self_

features:
  sample_rate: auto
  train_from: auto

augment:
  frequency_warp: 0.12
  frequency_mask_share: 0.1
  time_mask_frames: 6  # a longer mask can hide a whole short word, which no context gives away

lang:
  lexicon: auto
  split_words: auto
  min_count: auto
  phone_order: auto

decode:
  choose_by: auto
  consensus: auto
  copies: auto
  phone_penalty: auto
  xent_share: auto

lm:
  letter_order: auto

train:
  little_data: auto
  epochs: auto
  batch_seconds: auto
  validate_epochs: auto
  max_seconds: auto
  workers: auto

# These caps suit an4/tdnn. See docs/optimizers.md for how to fit them to your data.
tuned:
  max_change_layer_cap: 0.075
  max_change_model_cap: 0.15
