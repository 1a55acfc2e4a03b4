_target_: asr.optim.schedules.Cosine
