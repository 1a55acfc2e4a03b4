"""Audio files and arrays: checking, decoding and resampling them. Nothing here knows about corpora or lhotse."""
