recipe: custom/rnnt
seed: 1
device: cpu
backend: native
exp_dir: run
cache_dir: cache
corpus:
  _target_: asr.local.custom.Custom
  root: null
  train: corpus/wav/train
  dev: held-out
  test: held-out
  url: null
  sha256: null
  content_sha256: null
  audio_column: null
  text_column: null
  speaker_column: null
  id_column: null
  channel: null
  allow_commands: false
  skip_bad: false
  keep_empty: false
  max_seconds: 300.0
  max_characters: 10000
  hold_out: utterances
  hold_out_share: 0.1
  reserve_test: true
  unicode_form: NFKC
  case: upper
  punctuation: remove
model:
  _target_: asr.models.transducer.TdnnfTransducer
  width: 24
  context: 2
  embedding: 4
  predictor_dropout: 0.2
  predictor_masking: 0.8
  joint_width: 16
  joint_dropout: 0.0
  monotonic: true
  channels: 2
  bottleneck: 8
  dilations:
  - 1
  - 2
  subsampling: 4
  dropout: 0.05
  input_bins: null
  blank_prior: 0.9
loss:
  _target_: asr.criteria.transducer.TransducerLoss
  ctc_weight: 1.0
  ctc_units: tokens
  ramp: 0.2
  prune_range: null
optim:
  _target_: asr.optim.Adam
  lr: 0.02
  betas:
  - 0.9
  - 0.98
  eps: 1.0e-08
  weight_decay: 0.05
  bias_correction: true
  weight_decay_mode: decoupled
  max_grad_value: .inf
  max_grad_norm: .inf
  max_change_per_layer: .inf
  max_change: .inf
  layers: tensor
  loss_per: frame
  groups: {}
schedule:
  _target_: asr.optim.schedules.Cosine
  warmup: 0.05
  final: 0.02
features:
  sample_rate: 16000
  num_mel_bins: 80
  low_freq: 20.0
  high_freq: -400.0
  train_from: cache
  kind: kaldi
  trim_db: null
augment:
  speed: 0.15
  any_speed: false
  frequency_warp: 0.08
  frequency_masks: 2
  frequency_mask_share: 0.15
  time_masks: 2
  time_mask_share: 0.05
  time_mask_frames: 6
  round_time_masks: false
units:
  kind: word
  pieces: 42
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
  epochs: 131
  max_steps: 120
  stop_wer: null
  global_batch: null
  batch_seconds: 3.0
  last_batch: keep
  pass_utterances: null
  pass_seconds: null
  pass_cells: null
  buckets: 10
  min_seconds: 0.07
  max_seconds: 40.0
  ema_decay: 0.99
  ema_warmup: true
  precision: auto
  workers: 0
  validate_epochs: 50
  checkpoint_steps: 500
  keep_checkpoints: 2
  max_skipped_steps: 10
  rank_invariant: false
  init_from: null
  freeze: []
decode:
  method: beam
  beam: 4
  max_symbols: 4
  max_tokens: null
  blank_penalty: 0.0
  fusion_weight: 0.3
  fusion_bonus: 1.5
  checkpoint: final
  averaged: true
  batch_seconds: 200.0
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
