# A Conformer for 30 to 300 hours of speech, and for a GPU.
_target_: asr.models.encoders.conformer.ConformerEncoderSettings
width: 256
layers: 12
heads: 4
feed_forward: 1024
kernel: 31
attention_reach: 128
channels: 64
