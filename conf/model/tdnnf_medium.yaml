# A TDNN-F transducer for 2 to 30 hours of speech.
_target_: asr.models.transducer.TdnnfTransducer
channels: 16
width: 256
bottleneck: 64
dilations: [1, 1, 1, 2, 2, 3, 3]
dropout: 0.05
embedding: 64
joint_width: 96
predictor_masking: 0.2
