# SgdMaxChange of Kaldi's PR 4032, for one worker; use it with schedule=kaldi.
# Its script also clamps gradients (max_grad_value=5), but whether its SGD runs did is not on record.
_target_: asr.optim.SgdMaxChange
lr: 1e-3
loss_per: sum
momentum: 0.0
weight_decay: 5e-4
cap_momentum: true
layers: tensor
max_change_per_layer: 0.75
max_change: 1.5
