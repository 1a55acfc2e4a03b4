"""Reads the command line of `asr run` with Hydra, and answers Hydra's own flags. Nothing here is public.

No module of this package loads the stages or reads a corpus, so a mistake is found before that time is spent.
"""
