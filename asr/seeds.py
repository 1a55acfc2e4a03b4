"""Derives independent random streams from a run's one seed."""

import hashlib


def derive_seed(seed: int, purpose: str, index: int = 0) -> int:
    """Return the seed of the stream named `purpose`, for the step or epoch `index`.

    It is a hash and not a sum, since with a sum seed 0 would repeat in epoch 1 what seed 1 did in epoch 0.
    """
    digest = hashlib.sha256(f"{seed}/{purpose}/{index}".encode()).digest()
    return int.from_bytes(digest[:8], "little") >> 1
