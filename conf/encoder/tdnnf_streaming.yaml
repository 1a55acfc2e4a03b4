# Five TDNN-F layers that stream, in chunks of 80 ms with 200 ms of look-ahead.
_target_: asr.models.encoders.streaming_tdnnf.StreamingTdnnfEncoderSettings
width: 192
channels: 24
dropout: 0.05
