# @package _global_
# ESPnet's Conformer transducer for LibriSpeech's 100 hours, for a GPU. It has not been trained.
# docs/conformer.md lists where it differs from ESPnet's.
defaults:
  - /base
  - override /corpus: librispeech
  - override /features: fbank80
  - override /units: sentencepiece
  - override /model: transducer
  - override /encoder: conformer_espnet
  - override /schedule: inverse_root
  - override /decode: beam
  - _self_

corpus:
  train: train-clean-100

features:
  train_from: audio

augment:
  speed: 0.1
  frequency_warp: 0.0
  frequency_masks: 2
  frequency_mask_share: 0.34  # 27 of 80 bins
  time_masks: 5
  time_mask_share: 0.05
  time_mask_frames: null

units:
  pieces: 500

model:
  embedding: 256
  predictor_masking: 0.0
  joint_width: 320

loss:
  ctc_weight: 0.3

optim:
  loss_per: utterance
  weight_decay: 1e-6
  max_grad_norm: 5.0

train:
  epochs: 210  # ESPnet has 70, each over three copies of the data at different speeds
  batch_seconds: 4000  # ESPnet has 64 million input values in a step
  pass_seconds: 500
  buckets: 30
  max_seconds: 30
  ema_decay: 0.9995
  validate_epochs: 3
  workers: null

decode:
  beam: 10

# The other optimizers keep the learning rates of conf/base.yaml.
tuned:
  adam: 2e-3
