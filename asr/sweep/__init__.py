"""Implements `asr run -m`, which does a run for each combination of values. Nothing here is public."""
