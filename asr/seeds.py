"""Independent random streams from one seed."""

import hashlib


def derive_seed(seed: int, purpose: str, index: int = 0) -> int:
    """A hash, not a sum: with a sum, seed 0 would repeat in epoch 1 what seed 1 did in epoch 0."""
    digest = hashlib.sha256(f"{seed}/{purpose}/{index}".encode()).digest()
    return int.from_bytes(digest[:8], "little") >> 1
