# The Conformer of conformer.yaml, trained on chunks of several sizes. It streams in chunks of 280 ms by default.
_target_: asr.models.encoders.streaming_conformer.StreamingConformerEncoderSettings
