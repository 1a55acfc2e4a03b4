# @package _global_
# Kaldi's AISHELL s10 recipe, from a flat start. The three runs of its PR 4032 are
# optim=kaldi_pr4032_adam, optim=kaldi_pr4032 and optim=kaldi_pr4032_doubled. See docs/tdnn.md.
defaults:
  - /base
  - override /corpus: aishell
  - override /features: fbank40
  - override /augment: none
  - override /model: chain_s10
  - override /loss: lfmmi
  - override /schedule: kaldi
  - override /decode: graph
  - _self_

features:
  train_from: audio

augment:
  speed: 0.1

lang:
  split_words: true

decode:
  choose_by: cer

train:
  epochs: 6
  batch_seconds: 192  # Kaldi's 128 chunks of 1.5 s

# Not tuned on the full corpus. At Kaldi's 1e-3, Adam's flat start stalled on a sample. The others are an4/rnnt's.
tuned:
  adam: 2e-4
  lamb: 1e-2
  max_change: 0.2
  max_change_decay: 1e-3
