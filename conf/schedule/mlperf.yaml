_target_: asr.optim.schedules.WarmupHoldDecay
