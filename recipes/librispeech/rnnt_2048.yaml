# @package _global_
# The settings of MLPerf's reference runs with a batch size of 2048, which took 56.50 epochs on average.
defaults:
  - /librispeech/rnnt
  - _self_

model: {init_scale: 0.5}
schedule: {warmup_epochs: 6, hold_epochs: 33, decay: 0.939}
train: {global_batch: 2048, ema_decay: 0.995}
tuned: {lamb: 0.007, lamb_betas: [0.9, 0.999]}
