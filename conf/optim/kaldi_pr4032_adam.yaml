# The Adam that Kaldi's PR 4032 compared max-change with, for one worker. Use it with schedule=kaldi.
_target_: asr.optim.Adam
lr: 1e-3
loss_per: sum
weight_decay: 5e-4
weight_decay_mode: l2
max_grad_value: 5.0
