# Speed perturbation, a random warp of the frequency axis, and SpecAugment's masks.
speed: 0.15
frequency_warp: 0.08
frequency_masks: 2
frequency_mask_share: 0.15
time_masks: 2
time_mask_share: 0.05
