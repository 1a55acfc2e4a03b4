# NVIDIA's FastConformer in its size Large. Parakeet has the same design, with a width of 1024 and 24 or 42 layers.
_target_: asr.models.encoders.conformer.ConformerEncoderSettings
width: 512
layers: 17
heads: 8
feed_forward: 2048
kernel: 9
positions: transformer_xl
attention_reach: null
subsampling: 8
channels: 256
depthwise_subsampling: true
normalise: mean_and_variance
bias: true
convolution_bias: true
feed_forward_dropout: 0.1
attention_dropout: 0.1
