"""Front ends, which turn audio into features, and the augmentation and storage of those features."""
