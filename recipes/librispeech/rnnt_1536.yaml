# @package _global_
# The settings of MLPerf's reference runs with a batch size of 1536, which took 48.89 epochs on average.
defaults:
  - /librispeech/rnnt
  - _self_

model: {init_scale: 0.5}
schedule: {warmup_epochs: 5, hold_epochs: 26, decay: 0.92}
train: {global_batch: 1536, ema_decay: 0.995}
tuned: {lamb: 0.0072, lamb_betas: [0.9, 0.999]}
