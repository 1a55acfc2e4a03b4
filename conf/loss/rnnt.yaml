# Graves's lattice: a frame may emit any number of tokens.
_target_: asr.criteria.transducer.TransducerLoss
monotonic: false
