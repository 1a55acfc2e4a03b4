# icefall's ScaledAdam, as its Zipformer recipes set it. They use it with schedule=eden.
# The recipe supplies the learning rate.
_target_: asr.optim.ScaledAdam
lr: ${tuned.scaled_adam}
clipping_scale: 2.0
