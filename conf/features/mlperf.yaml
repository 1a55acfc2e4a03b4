# What MLPerf's RNN-T reference computes with DALI.
kind: mlperf
num_mel_bins: 80
low_freq: 0.0
high_freq: 0.0
trim_db: 60.0
train_from: audio
