# A stateless predictor and a joint network, over the encoder that encoder=NAME chooses.
_target_: asr.models.transducer.TransducerHead
blank_prior: 0.9
