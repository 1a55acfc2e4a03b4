# icefall's Eden, for optim=scaled_adam. Its defaults are those of the Zipformer on 960 hours.
_target_: asr.optim.schedules.Eden
