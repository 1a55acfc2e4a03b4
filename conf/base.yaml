# What every recipe starts from. Keys left out take their class's default; `asr run --show` prints them all.
defaults:
  - _self_
  - corpus: demo
  - features: fbank80
  - augment: standard
  - units: char
  - model: tdnnf_small
  - loss: rnnt
  - optim: adam
  - schedule: cosine
  - decode: greedy
  - parallel: single
  - kernels: auto

seed: 1
device: auto

# The peak rate of each optimizer, and SGD's weight decay. A recipe replaces these by the ones that it has tuned.
tuned:
  adam: 3e-3
  lamb: 1e-2
  max_change: 0.2
  max_change_decay: 1e-3
