# A TDNN-F transducer for up to 2 hours of speech.
_target_: asr.models.transducer.TdnnfTransducer
channels: 24
width: 192
bottleneck: 64
dilations: [1, 2, 2, 3, 3]
dropout: 0.05
