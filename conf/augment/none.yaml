# No augmentation.
speed: 0.0
