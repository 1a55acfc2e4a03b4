recipe: librispeech/rnnt
seed: 1
device: cpu
backend: native
exp_dir: run
cache_dir: cache
corpus:
  _target_: asr.local.an4.An4
  root: corpus
  train: train
  dev: dev
  test: test
  url: https://github.com/cmusphinx/an4/archive/b567d132f43304e70a2b2eca6077f22255311812.tar.gz
  sha256: null
  content_sha256: bfee7bf70c411871e756d18a8c7edfd2cc943cefb119de9cee52cf88a21cb80d
  dev_every: 10
model:
  _target_: asr.models.lstm.LstmTransducer
  stacking: 3
  width: 16
  lower_layers: 1
  reduction: 2
  upper_layers: 1
  dropout: 0.1
  predictor_width: 8
  predictor_layers: 1
  predictor_dropout: 0.3
  joint_width: 16
  joint_dropout: 0.3
  init_scale: 1.0
  monotonic: false
loss:
  _target_: asr.criteria.transducer.TransducerLoss
  ctc_weight: 1.0
  ctc_units: tokens
  ramp: 0.0
  prune_range: null
optim:
  _target_: asr.optim.Lamb
  lr: 0.03
  betas:
  - 0.9
  - 0.999
  eps: 1.0e-09
  weight_decay: 0.001
  bias_correction: true
  ratio_min: 0.0
  ratio_max: .inf
  trust_without_decay: false
  max_grad_norm: 1.0
  max_grad_value: .inf
  max_change_per_layer: .inf
  max_change: .inf
  layers: tensor
  loss_per: utterance
  groups: {}
schedule:
  _target_: asr.optim.schedules.WarmupHoldDecay
  warmup_epochs: 0
  hold_epochs: 40
  decay: 0.935
  min_lr: 1.0e-05
features:
  sample_rate: 16000
  num_mel_bins: 16
  low_freq: 0.0
  high_freq: 0.0
  train_from: audio
  kind: mlperf
  trim_db: 60.0
augment:
  speed: 0.15
  any_speed: true
  frequency_warp: 0.0
  frequency_masks: 0
  frequency_mask_share: 0.25
  time_masks: 1
  time_mask_share: 0.03
  time_mask_frames: null
  round_time_masks: true
units:
  kind: word
  pieces: 1024
  algorithm: unigram
lang:
  lexicon: auto
  split_words: false
  context: biphone
  max_pdfs: 4000
  min_count: 100.0
  phone_order: 4
  extra_histories: 2000
  silence_at_edges: 0.8
  silence_between: 0.2
lm:
  arpa: null
  text: null
  order: 3
train:
  epochs: 100
  max_steps: 120
  stop_wer: null
  global_batch: 8
  batch_seconds: 100.0
  last_batch: keep
  pass_utterances: 4
  pass_seconds: null
  pass_cells: null
  buckets: 6
  min_seconds: 0.1
  max_seconds: 16.7
  ema_decay: 0.5
  ema_warmup: false
  precision: auto
  workers: null
  validate_epochs: 50
  checkpoint_steps: 500
  keep_checkpoints: 2
  max_skipped_steps: 10
  rank_invariant: false
  init_from: null
  freeze: []
decode:
  method: greedy
  beam: 4
  max_symbols: 2
  max_tokens: 300
  blank_penalty: 1.0
  fusion_weight: 0.3
  fusion_bonus: 1.5
  checkpoint: final
  averaged: true
  batch_seconds: 2000.0
  graph_beam: 15.0
  max_active: 7000
  lattice_beam: 8.0
  lm_weights:
  - 7
  - 8
  - 9
  - 10
  - 11
  - 12
  - 13
  - 14
  - 15
  - 16
  - 17
  penalties:
  - 0.0
  - 0.5
  - 1.0
  choose_by: wer
log:
  flush_steps: 50
  layer_steps: 1000
  transcripts: 5
  mlperf: false
  mlperf_org: asr
parallel:
  layout: single
  processes: null
  tensor_ranks: null
  timeout: 600.0
