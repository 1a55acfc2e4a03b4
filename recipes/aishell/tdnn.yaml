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

# Adam's learning rate is below Kaldi's 1e-3, at which the flat start stalled on a sample of the corpus.
# It has not been tuned on the full corpus. The other optimizers keep the learning rates of conf/base.yaml.
tuned:
  adam: 2e-4
