# A CTC output layer over the encoder that encoder=NAME chooses.
_target_: asr.models.ctc.CtcHead
