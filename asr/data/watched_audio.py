"""Reads a set's audio only while its files hold what the set's fingerprint was computed from."""

from collections.abc import Callable, Mapping, Sequence
from typing import Generic, TypeVar

import numpy as np

from asr.data.utterance import Utterance
from asr.errors import UserError
from asr.integrity import FileState, Stamp, file_sha256

_STATE = np.dtype([("stamp", "<i8", len(Stamp._fields)), ("digest", "S64")])
_Read = TypeVar("_Read")


class WatchedAudio(Generic[_Read]):
    """Reads an utterance's audio by its place in the set, and raises `UserError` if its file has been edited.

    Args:
        utterances: The utterances of the set.
        states: The state of each audio file when the set's fingerprint was computed.
        read: Reads an utterance's samples, and returns them or what it has found in them.
    """

    def __init__(
        self, utterances: Sequence[Utterance], states: Mapping[str, FileState], read: Callable[[Utterance], _Read]
    ) -> None:
        self._utterances = utterances
        self._read = read
        # Loader workers share an array, but would each come to own a copy of a dictionary.
        self._states = np.fromiter((tuple(states[each.audio]) for each in utterances), _STATE, len(utterances))
        self._later_stamps: dict[str, Stamp] = {}  # of files that were touched or restored, and so are unchanged

    def __getitem__(self, index: int) -> _Read:
        utterance = self._utterances[index]
        state = self._states[index]
        trusted = self._later_stamps.get(utterance.audio) or Stamp(*state["stamp"].tolist())
        while True:
            samples = self._read(utterance)
            try:
                stamp = Stamp.of(utterance.audio)
                if stamp == trusted:
                    return samples
                digest = file_sha256(utterance.audio)
            except OSError as error:
                raise UserError(f"{utterance.audio} cannot be read ({error.strerror}). Restore the file.") from None
            if digest != state["digest"].decode():
                raise UserError(
                    f"{utterance.audio} (utterance '{utterance.id}') has changed since this run checked the corpus. "
                    "Restore the file or leave it as it is now, and run the same command again."
                )
            # The file may have been restored only after it was read, so it is read again.
            trusted = self._later_stamps[utterance.audio] = stamp
