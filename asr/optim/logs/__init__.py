"""Turns the reports of an optimizer into the TensorBoard view, for the trainer and for any other loop."""
