# A Conformer for more than 300 hours of speech, and for a GPU.
_target_: asr.models.encoders.conformer.ConformerEncoderSettings
width: 512
layers: 17
heads: 8
feed_forward: 2048
kernel: 31
attention_reach: 128
channels: 128
