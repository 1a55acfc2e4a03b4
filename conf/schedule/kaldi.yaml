# The learning rate falls by a constant factor after each epoch, as in Kaldi's PR 4032.
_target_: asr.optim.schedules.EpochDecay
