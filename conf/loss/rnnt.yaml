# The RNN-T loss with an auxiliary CTC loss, which makes the run a transducer.
_target_: asr.criteria.transducer.TransducerLoss
