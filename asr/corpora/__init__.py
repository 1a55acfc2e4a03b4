"""Importing users' corpora: reading their formats, checking each utterance, and holding out dev and test sets."""
