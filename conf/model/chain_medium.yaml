# A TDNN-F chain model for 2 to 30 hours of speech.
_target_: asr.models.chain.TdnnfChain
channels: 16
full_rate_layers: 0
width: 256
bottleneck: 64
head_bottleneck: 96
dilations: [1, 1, 1, 2, 2, 3, 3]
dropout: 0.1
