# The CTC loss alone, which makes the run a CTC model. Use it with model=ctc.
_target_: asr.criteria.ctc.CtcLoss
