# A TDNN-F transducer whose sizes follow from the hours of a custom corpus, as conf/sizes.yaml says.
_target_: asr.models.transducer.TdnnfTransducer
input_bins: auto
channels: auto
width: auto
bottleneck: auto
dilations: auto
dropout: 0.05
embedding: auto
joint_width: auto
predictor_masking: auto
blank_prior: 0.9
