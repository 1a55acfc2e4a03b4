"""A module for each command of `asr`."""
