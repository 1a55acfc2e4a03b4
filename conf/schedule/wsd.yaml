# Warm-up, stable, decay: the learning rate holds at its peak until shortly before the end. It suits extending a run.
_target_: asr.optim.schedules.WarmupStableDecay
