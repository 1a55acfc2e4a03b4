# MLPerf's LSTM transducer, whose sizes are the class's defaults.
# It needs normalised features, as features=mlperf gives.
_target_: asr.models.lstm.LstmTransducer
