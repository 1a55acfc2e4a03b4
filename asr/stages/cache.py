"""The cache has moved to asr.runs.cache."""

from asr.runs.cache import Entry, content_digests, file_digest, file_sha256, fingerprint

__all__ = ["Entry", "content_digests", "file_digest", "file_sha256", "fingerprint"]
