num_mel_bins: 40
