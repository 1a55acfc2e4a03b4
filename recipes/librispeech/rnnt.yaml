# @package _global_
# MLPerf's RNN-T reference on LibriSpeech, with the defaults of its script. See docs/mlperf.md.
# The recipes librispeech/rnnt_<batch size> hold the settings of its reference runs.
defaults:
  - /base
  - optional /librispeech/optim@optim: ${optim}
  - override /corpus: librispeech
  - override /features: mlperf
  - override /augment: mlperf
  - override /units: sentencepiece
  - override /model: mlperf
  - override /optim: lamb
  - override /schedule: mlperf
  - override /decode: greedy
  - _self_

units:
  pieces: 1024  # 1,023 word pieces and the blank

loss:
  ctc_weight: 0.0

optim:
  loss_per: utterance

schedule:
  warmup_epochs: 6
  hold_epochs: 40
  decay: 0.935
  min_lr: 1e-5

train:
  epochs: 100
  stop_wer: 5.8
  global_batch: 1024
  pass_utterances: 256
  buckets: 1
  max_seconds: 16.7
  ema_decay: 0.999
  ema_warmup: false
  workers: null

decode:
  max_symbols: 30
  max_tokens: 300
  batch_seconds: 2000

log:
  mlperf: auto

# Only LAMB's values are MLPerf's. The other two optimizers keep the learning rates of conf/base.yaml, untuned.
tuned:
  lamb: 4e-3
  lamb_betas: [0.9, 0.999]
