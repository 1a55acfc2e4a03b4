# A Conformer for up to 2 hours of speech.
_target_: asr.models.encoders.conformer.ConformerEncoderSettings
width: 96
layers: 6
feed_forward: 288
attention_reach: 16
