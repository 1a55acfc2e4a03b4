# A TDNN-F chain model for up to 2 hours of speech.
_target_: asr.models.chain.TdnnfChain
channels: 32
full_rate_layers: 0
width: 192
bottleneck: 48
head_bottleneck: 64
dilations: [1, 1, 1, 1, 2]
dropout: 0.2
dropout_start: 0.0
dropout_peak: 0.2
