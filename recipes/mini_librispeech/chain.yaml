# @package _global_
# Kaldi's protocol for Mini LibriSpeech: all five hours, OpenSLR's lexicon and language models, and dev-clean-2.
# Its results are in docs/results.md.
defaults:
  - /base
  - override /corpus: mini_librispeech
  - override /features: fbank40
  - override /model: chain_large
  - override /loss: lfmmi
  - override /optim: muon
  - override /decode: graph
  - _self_

# As in Kaldi's table, the LM weight is chosen on the set that is reported. For an untouched set, name another dev.
corpus:
  dev: dev-clean-2
  test: dev-clean-2

model:
  dilations: [1, 1, 1, 1, 2, 2, 2, 2, 3, 3]
  dropout: 0.2
  dropout_start: 0.1
  dropout_peak: 0.4

augment:
  frequency_warp: 0.12
  frequency_mask_share: 0.25
  time_masks: 40
  time_mask_share: 0.012
  time_mask_frames: 15

lang:
  lexicon: https://www.openslr.org/resources/11/librispeech-lexicon.txt#md5=28f72663f6bfed7cd346283c064c315b
  drop_stress: true
  phone_order: 3
  min_count: 500  # which leaves about 230 pdfs

lm:
  arpa: https://www.openslr.org/resources/11/3-gram.pruned.3e-7.arpa.gz#md5=8f67ec741827742eee05799ab7605b50
  rescore_arpa: https://www.openslr.org/resources/11/3-gram.arpa.gz#md5=74cbb837e582378c26c602e1c8cbcb9c
  order: 4  # for lm.corpus
  min_count: 1  # for lm.corpus, whose rarest words are names that new speech has too
  graph_ngrams: 2000000

train:
  epochs: 28
  global_batch: 8
  buckets: 20
  validate_epochs: 14
  ema_decay: 0.999

decode:
  copies: 3
  phone_penalty: 0.4

tuned:
  muon: 2.5e-3
  muon_weight_decay: 0.3
