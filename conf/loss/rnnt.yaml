_target_: asr.criteria.transducer.TransducerLoss
