# A TDNN-F chain model for 300 hours or more of speech. Its sizes are a rule of thumb, and have not been tuned.
_target_: asr.models.chain.TdnnfChain
channels: 64
full_rate_layers: 0
width: 1024
bottleneck: 128
head_bottleneck: 256
dilations: [1, 1, 1, 1, 1, 1, 1, 1, 2, 2, 2, 2, 3, 3]
dropout: 0.1
