# Three unidirectional LSTM layers. Use it with model=transducer, model=chain or model=ctc.
_target_: asr.models.encoders.lstm.LstmEncoderSettings
