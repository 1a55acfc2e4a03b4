# Muon for the hidden matrices and convolution kernels, and AdamW for the rest.
# The recipe supplies the learning rate and the weight decay.
_target_: asr.optim.Muon
lr: ${tuned.muon}
weight_decay: ${tuned.muon_weight_decay}
adjust_lr_fn: match_rms_adamw  # so that the one learning rate suits both rules
adam_for: ["*embedding.*", "*output.*"]  # each row of these belongs to one token, so Muon should not mix them
betas: [0.9, 0.98]
