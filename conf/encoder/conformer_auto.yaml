# A Conformer whose sizes follow from the hours of a custom corpus, as conf/sizes.yaml says.
_target_: asr.models.encoders.conformer.ConformerEncoderSettings
width: auto
layers: auto
heads: auto
feed_forward: auto
kernel: auto
attention_reach: auto
channels: auto
input_bins: auto
