# A TDNN-F transducer for 300 hours or more of speech. Its sizes are a rule of thumb, and have not been tuned.
_target_: asr.models.transducer.TdnnfTransducer
channels: 64
width: 1024
bottleneck: 160
dilations: [1, 1, 1, 1, 1, 2, 2, 2, 2, 2, 3, 3, 3, 3]
dropout: 0.05
embedding: 256
joint_width: 512
predictor_masking: 0.0
