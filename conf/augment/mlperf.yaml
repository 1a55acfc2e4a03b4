# The speed perturbation and SpecAugment of MLPerf's RNN-T reference.
speed: 0.15
any_speed: true
frequency_masks: 2
frequency_mask_share: 0.25  # 20 of 80 bins
time_masks: 10
time_mask_share: 0.03
time_mask_frames: null
round_time_masks: true
