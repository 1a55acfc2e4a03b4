"""Writing and mapping numpy's files, with errors that name the file."""

import io
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from asr.files import write_bytes
from asr.integrity import DamagedFile


def write_array(path: Path, array: NDArray) -> None:
    """Write a .npy file in one step."""
    # Given a real file, numpy writes through C, and may leave it cut short on a full disk without a word.
    content = io.BytesIO()
    np.save(content, array)
    write_bytes(path, content.getbuffer())


def map_array(path: Path) -> NDArray:
    """Map a .npy file into memory, for reading. Raises `DamagedFile` if it is no such file."""
    try:
        return np.asarray(np.lib.format.open_memmap(path, "r"))
    except FileNotFoundError:
        raise DamagedFile(path, "is missing") from None
    except ValueError:
        raise DamagedFile(path, "is damaged") from None
