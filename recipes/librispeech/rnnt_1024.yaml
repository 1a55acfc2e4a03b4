# @package _global_
# The settings of MLPerf's reference runs with a batch size of 1024, which took 44.50 epochs on average.
defaults:
  - /librispeech/rnnt
  - _self_

model: {init_scale: 0.5}
schedule: {warmup_epochs: 3, hold_epochs: 17, decay: 0.9037}
train: {global_batch: 1024, ema_decay: 0.992}
tuned: {lamb: 0.007447, lamb_betas: [0.9, 0.999]}
