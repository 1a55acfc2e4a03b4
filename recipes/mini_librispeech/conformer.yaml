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

# As in mini_librispeech/chain, dev is the set that is reported. For an untouched set, name another dev.
corpus:
  dev: dev-clean-2
  test: dev-clean-2

units:
  pieces: 64

augment:
  frequency_warp: 0.12
  frequency_mask_share: 0.2
  time_masks: 24
  time_mask_share: 0.012
  time_mask_frames: 15

model:
  embedding: 64
  joint_width: 64  # on a CPU, the time of the transducer loss grows in proportion to this
  predictor_masking: 0.2

loss:
  ramp: 0.1
  intermediate_weight: 0.3

lm:
  arpa: https://www.openslr.org/resources/11/3-gram.pruned.3e-7.arpa.gz#md5=8f67ec741827742eee05799ab7605b50
  order: 4  # for lm.corpus

train:
  epochs: 26
  global_batch: 8
  buckets: 20
  validate_epochs: 13
  ema_decay: 0.998

decode:
  beam: 32
  copies: 3
  fusion_weight: 0.7
  fusion_bonus: -1.0
  fusion_blank_penalty: 2.5

tuned:
  adam: 1.5e-3
  muon: 3e-3
  muon_weight_decay: 0.15
