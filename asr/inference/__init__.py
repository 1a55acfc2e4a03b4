"""Turns audio into words with a trained model: the families' decoders, cutting, word times and output formats."""
