# @package _global_
# The settings of MLPerf's reference runs with a batch size of 3072, which took 65.11 epochs on average.
defaults:
  - /librispeech/rnnt
  - _self_

model: {init_scale: 0.35}
schedule: {warmup_epochs: 9, hold_epochs: 40, decay: 0.94}
train: {global_batch: 3072, ema_decay: 0.985}
tuned: {lamb: 0.009, lamb_betas: [0.9, 0.995]}
