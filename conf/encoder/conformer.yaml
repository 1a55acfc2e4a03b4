# A Conformer of about 2.5 million weights, for 2 to 30 hours of speech. It is small enough to train on a CPU.
_target_: asr.models.encoders.conformer.ConformerEncoderSettings
