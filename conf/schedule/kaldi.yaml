_target_: asr.optim.schedules.EpochDecay
