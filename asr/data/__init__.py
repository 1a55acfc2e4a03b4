"""Cuts, audio, features, augmentation and batches."""
