"""The trainer, with its gradient accumulation, checkpoints and logs."""
