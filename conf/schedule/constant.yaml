# A constant learning rate, without warm-up.
_target_: asr.optim.schedules.Cosine
warmup: 0.0
final: 1.0
