"""A way to ask a decoder whether a header states a length, or the length only follows from the size of the file."""

import io
import os
from typing import Any


class ResizedFile(io.FileIO):
    """A file, open for reading, that reports a size of our choice."""

    def __init__(self, path: str, size: int) -> None:
        super().__init__(path)
        self._size = size
        self._position = 0  # kept here, because a file system refuses to seek very far beyond the real end

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        origin = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self._size}[whence]
        self._position = max(0, origin + offset)
        return self._position

    def tell(self) -> int:
        return self._position

    def read(self, size: int | None = -1, /) -> bytes:
        data = os.pread(self.fileno(), size or 0, self._position)
        self._position += len(data)
        return data

    def readinto(self, buffer: Any, /) -> int:
        data = self.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)
