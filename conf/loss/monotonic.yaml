# At most one token a frame. A stateless predictor then need not tell a repeated word from the one just emitted.
_target_: asr.criteria.transducer.TransducerLoss
monotonic: true
