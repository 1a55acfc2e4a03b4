# What sherpa-onnx computes by default.
num_mel_bins: 80
