# The third run of Kaldi's PR 4032: max-change at twice the rate.
defaults:
  - kaldi_pr4032
  - _self_

lr: 2e-3
