# @package _global_
# The settings of MLPerf's reference runs with a batch size of 6144, which took 95.56 epochs on average.
defaults:
  - /librispeech/rnnt
  - _self_

model: {init_scale: 0.5}
schedule: {warmup_epochs: 16, hold_epochs: 40, decay: 0.97}
train: {global_batch: 6144, ema_decay: 0.96, epochs: 130}
tuned: {lamb: 0.014, lamb_betas: [0.82, 0.98]}
