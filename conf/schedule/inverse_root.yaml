# A linear warm-up, after which the learning rate falls with the root of the step, as in ESPnet's WarmupLR.
_target_: asr.optim.schedules.InverseRoot
