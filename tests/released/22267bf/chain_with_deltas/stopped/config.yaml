recipe: an4/tdnn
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
  _target_: asr.models.chain.TdnnfChain
  width: 24
  bottleneck: 8
  head_bottleneck: 8
  channels: 0
  cepstra: false
  full_rate_layers: 1
  dilations:
  - 1
  - 2
  dropout: 0.2
  dropout_start: 0.0
  dropout_peak: 0.2
loss:
  _target_: asr.criteria.lfmmi.LfmmiLoss
  leak: 0.1
  output_l2: 5.0e-05
  xent_weight: 0.1
  k2_beam: 20.0
optim:
  _target_: asr.optim.Adam
  lr: 0.01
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
  num_mel_bins: 40
  low_freq: 20.0
  high_freq: -400.0
  train_from: audio
  kind: kaldi
  trim_db: null
augment:
  speed: 0.15
  any_speed: false
  frequency_warp: 0.12
  frequency_masks: 2
  frequency_mask_share: 0.1
  time_masks: 2
  time_mask_share: 0.05
  time_mask_frames: 6
  round_time_masks: false
units:
  kind: char
  pieces: 500
  algorithm: unigram
lang:
  lexicon: auto
  split_words: false
  context: biphone
  max_pdfs: 4000
  min_count: 50.0
  phone_order: 2
  extra_histories: 2000
  silence_at_edges: 0.8
  silence_between: 0.2
lm:
  arpa: null
  text: null
  order: 3
train:
  epochs: 70
  max_steps: 120
  stop_wer: null
  global_batch: 8
  batch_seconds: 100.0
  last_batch: keep
  pass_utterances: null
  pass_seconds: null
  pass_cells: null
  buckets: 10
  min_seconds: 0.1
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
  method: graph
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
  - 9
  - 10
  penalties:
  - 0.0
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
