# An LSTM predictor and a joint network of Parakeet's sizes, over the encoder that encoder=NAME chooses.
_target_: asr.models.lstm.LstmTransducerHead
blank_prior: 0.9
