# The encoder of ESPnet's transducer for LibriSpeech's 100 hours.
_target_: asr.models.encoders.conformer.ConformerEncoderSettings
width: 256
layers: 15
heads: 4
feed_forward: 1024
kernel: 31
positions: transformer_xl
attention_reach: null
channels: 256
bias: true
convolution_bias: true
feed_forward_dropout: 0.1
attention_dropout: 0.1
