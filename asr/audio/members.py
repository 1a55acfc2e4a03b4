"""Reads an audio file in place inside a tar shard.

Such a member has an address, which stands wherever the path of an audio file does: SHARD:OFFSET+SIZE#CHECKSUM.
"""

import hashlib
import io
import re
from typing import NamedTuple

from asr.errors import UserError

CHECKSUM_DIGITS = 16  # the first of the member's SHA-256
_PLACE = re.compile(rf"(\d+)\+(\d+)#([0-9a-f]{{{CHECKSUM_DIGITS}}})")


class Member(NamedTuple):
    """The bytes of one audio file in a shard."""

    shard: str
    offset: int
    size: int
    checksum: str

    @property
    def address(self) -> str:
        return f"{self.shard}:{self.offset}+{self.size}#{self.checksum}"

    def read(self) -> bytes:
        """Return the member's bytes. Raises `UserError` unless they are those that the address was made for."""
        try:
            with open(self.shard, "rb") as file:
                file.seek(self.offset)
                content = file.read(self.size)
        except OSError as error:
            raise UserError(f"{self.shard} cannot be read ({error.strerror}). Restore the file.") from None
        if checksum_of(content) != self.checksum:
            raise UserError(
                f"{self.shard} has changed at byte {self.offset} since this run checked the corpus. Restore the file "
                "or leave it as it is now, and run the same command again."
            )
        return content


def checksum_of(content: bytes) -> str:
    """Return the checksum that goes into the address of a member with this content."""
    return hashlib.sha256(content).hexdigest()[:CHECKSUM_DIGITS]


def member_at(audio: str) -> Member | None:
    """Parse the address of a member. The path of an ordinary file gives None."""
    shard, _, place = audio.rpartition(":")
    match = _PLACE.fullmatch(place) if shard else None
    return Member(shard, int(match[1]), int(match[2]), match[3]) if match else None


def file_of(audio: str) -> str:
    """Return the path of the file that holds some audio: its shard's, or its own."""
    member = member_at(audio)
    return member.shard if member else audio


def openable(audio: str) -> str | io.BytesIO:
    """Turn the path of a file or the address of a member into something that soundfile opens."""
    member = member_at(audio)
    return io.BytesIO(member.read()) if member else audio
