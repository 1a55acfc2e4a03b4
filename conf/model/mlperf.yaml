# The class's defaults are MLPerf's RNN-T. It expects features normalised for each utterance.
_target_: asr.models.lstm.LstmTransducer
