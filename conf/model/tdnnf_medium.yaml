_target_: asr.models.transducer.TdnnfTransducer
channels: 32
width: 384
bottleneck: 96
dilations: [1, 1, 1, 2, 2, 2, 3, 3]
dropout: 0.1
embedding: 64
joint_width: 192
predictor_masking: 0.2
