"""A file for each corpus: raw files -> lhotse cuts."""
