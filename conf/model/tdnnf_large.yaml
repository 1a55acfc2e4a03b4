# A TDNN-F transducer for 30 to 300 hours of speech. Its sizes are a rule of thumb, and have not been tuned.
_target_: asr.models.transducer.TdnnfTransducer
channels: 32
width: 512
bottleneck: 96
dilations: [1, 1, 1, 1, 2, 2, 2, 3, 3, 3]
dropout: 0.05
embedding: 128
joint_width: 256
predictor_masking: 0.0
