# A TDNN-F chain model whose sizes follow from the hours of a custom corpus, as conf/sizes.yaml says.
_target_: asr.models.chain.TdnnfChain
channels: auto
full_rate_layers: 0
width: auto
bottleneck: auto
head_bottleneck: auto
dilations: auto
dropout: auto
dropout_start: 0.0
dropout_peak: 0.2
