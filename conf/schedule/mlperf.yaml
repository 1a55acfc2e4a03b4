# MLPerf's schedule: the learning rate warms up, holds, and then decays exponentially.
_target_: asr.optim.schedules.WarmupHoldDecay
