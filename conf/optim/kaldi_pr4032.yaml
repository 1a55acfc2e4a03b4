# The SGD with max-change of Kaldi's PR 4032, for one worker. Use it with schedule=kaldi.
# That PR's script also clamps gradients (max_grad_value=5), but it does not record whether its SGD runs did.
_target_: asr.optim.SgdMaxChange
lr: 1e-3
loss_per: sum
momentum: 0.0
weight_decay: 5e-4
cap_momentum: true
layers: tensor
max_change_per_layer: 0.75
max_change: 1.5
