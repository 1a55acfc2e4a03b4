# Five TDNN-F layers. Use it with model=transducer, model=chain or model=ctc.
_target_: asr.models.encoders.tdnnf.TdnnfEncoderSettings
width: 192
channels: 24
dropout: 0.05
