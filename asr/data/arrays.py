"""Writing and mapping numpy's files, with errors that name the file."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from asr.files import atomic
from asr.integrity import DamagedFile


def write_array(path: Path, array: NDArray) -> None:
    """Write a .npy file in one step."""
    # Given a real file, numpy writes through C, and may leave it cut short on a full disk without a word.
    array = np.ascontiguousarray(array)
    with atomic(path) as scratch, scratch.open("wb") as file:
        np.lib.format.write_array_header_1_0(file, np.lib.format.header_data_from_array_1_0(array))
        file.write(array.reshape(-1).view(np.uint8).data)


def map_array(path: Path) -> NDArray:
    """Map a .npy file into memory, for reading. Raises `DamagedFile` if it is no such file."""
    try:
        return np.asarray(np.lib.format.open_memmap(path, "r"))
    except FileNotFoundError:
        raise DamagedFile(path, "is missing") from None
    except ValueError:
        raise DamagedFile(path, "is damaged") from None
