"""Turns a pretrained model in the format of Hugging Face into the folder of a run, for `asr import`."""
