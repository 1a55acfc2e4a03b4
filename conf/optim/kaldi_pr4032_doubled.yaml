# The third run of Kaldi's PR 4032: SGD with max-change, at twice the learning rate.
defaults:
  - kaldi_pr4032
  - _self_

lr: 2e-3
