# Three unidirectional LSTM layers. Use it with model=transducer or model=chain.
_target_: asr.models.encoders.lstm.LstmEncoderSettings
