# @package _global_
# The settings of MLPerf's reference runs with a batch size of 512, which took 41.78 epochs on average.
defaults:
  - /librispeech/rnnt
  - _self_

model: {init_scale: 0.45}
schedule: {warmup_epochs: 1, hold_epochs: 11, decay: 0.915}
train: {global_batch: 512, ema_decay: 0.994}
tuned: {lamb: 0.0062, lamb_betas: [0.9, 0.9985]}
