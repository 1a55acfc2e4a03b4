# A streaming Conformer whose sizes follow from the hours of a custom corpus, as conf/sizes.yaml says.
defaults:
  - conformer_auto
  - _self_

_target_: asr.models.encoders.streaming_conformer.StreamingConformerEncoderSettings
