# A linear warm-up of the learning rate, then a cosine decay.
_target_: asr.optim.schedules.Cosine
