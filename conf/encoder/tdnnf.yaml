# Five TDNN-F layers. Use it with model=transducer or model=chain.
_target_: asr.models.encoders.tdnnf.TdnnfEncoderSettings
width: 192
channels: 24
dropout: 0.05
