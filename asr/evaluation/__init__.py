"""Scores a trained run on further sets, without changing the run."""
