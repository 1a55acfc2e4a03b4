# Every recipe starts from this file. A key that no file sets takes its class's default.
# `asr run --show` prints the value of every key.
defaults:
  - _self_
  - corpus: demo
  - features: fbank80
  - augment: standard
  - units: char
  - model: tdnnf_small
  - encoder: null  # encoder=NAME replaces a model that has its encoder built in by the head of its family
  - loss: rnnt
  - optim: adam
  - schedule: cosine
  - decode: greedy
  - parallel: single
  - kernels: auto

seed: 1
device: auto

# The files in optim/ read these values, so that optim=NAME brings a learning rate and caps that suit the recipe.
# A recipe may replace them by its own. On the command line, set optim.lr instead. See docs/results.md for their origin.
tuned:
  adam: 3e-3  # the peak learning rate of optim=adam
  lamb: 1e-2  # the peak learning rate of optim=lamb
  muon: 5e-3  # the peak learning rate of optim=muon
  muon_weight_decay: 0.05  # its weight decay
  scaled_adam: 0.045  # the peak learning rate of optim=scaled_adam
  natural_gradient: 2e-3  # the peak learning rate of optim=natural_gradient, whose loss is a sum
  natural_gradient_rank_in: 20  # its optim.rank_in; this value is Kaldi's
  natural_gradient_rank_out: 80  # its optim.rank_out; this value is Kaldi's
  max_change_lr: 0.2  # the peak learning rate of optim=max_change, which is SGD with caps
  max_change_weight_decay: 1e-3  # its weight decay
  max_change_layer_cap: 0.75  # its optim.max_change_per_layer; this value is Kaldi's
  max_change_model_cap: 1.5  # its optim.max_change; this value is Kaldi's
  sgd: ${tuned.max_change_lr}  # the peak learning rate of optim=sgd and optim=sgd_clipped, which have no caps
