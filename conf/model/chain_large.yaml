# A TDNN-F chain model for 30 to 300 hours of speech. Its sizes are a rule of thumb, and have not been tuned.
# It also suits five hours under the many masks and the dropout of mini_librispeech/chain.
_target_: asr.models.chain.TdnnfChain
channels: 32
full_rate_layers: 0
width: 512
bottleneck: 96
head_bottleneck: 192
dilations: [1, 1, 1, 1, 1, 2, 2, 2, 3, 3]
dropout: 0.1
