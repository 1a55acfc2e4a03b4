_target_: asr.models.chain.TdnnfChain
channels: 32
full_rate_layers: 0
width: 384
bottleneck: 96
head_bottleneck: 128
dilations: [1, 1, 1, 2, 2, 2, 3, 3]
dropout: 0.2
