"""Reads a set's audio only while its files hold what the set's fingerprint was computed from."""

from collections.abc import Callable, Sequence
from typing import Generic, TypeVar

from numpy.typing import NDArray

from asr.audio.members import member_at
from asr.data.file_states import state_at
from asr.data.utterance import Utterance
from asr.errors import UserError
from asr.integrity import Stamp, file_sha256

_Read = TypeVar("_Read")


class WatchedAudio(Generic[_Read]):
    """Reads an utterance's audio by its place in the set, and raises `UserError` if its file has been edited.

    Args:
        utterances: The utterances of the set.
        states: The state of each utterance's file when the set's fingerprint was computed, by `FileStates.array_for`.
        read: Reads an utterance's samples, and returns them or what it has found in them.
        on_fault: Is called before an error is raised.
    """

    def __init__(
        self,
        utterances: Sequence[Utterance],
        states: NDArray,
        read: Callable[[Utterance], _Read],
        on_fault: Callable[[], object],
    ) -> None:
        self._utterances = utterances
        self._states = states
        self._read = read
        self._on_fault = on_fault
        self._later_stamps: dict[str, Stamp] = {}  # of files that were touched or restored, and so are unchanged

    def __getitem__(self, index: int) -> _Read:
        try:
            return self._checked(index)
        except UserError:
            self._on_fault()
            raise

    def _checked(self, index: int) -> _Read:
        utterance = self._utterances[index]
        if member_at(utterance.audio):  # its address holds a checksum, which every read verifies
            return self._read(utterance)
        state = state_at(self._states, index)
        trusted = self._later_stamps.get(utterance.audio) or state.stamp
        while True:
            samples = self._read(utterance)
            try:
                stamp = Stamp.of(utterance.audio)
                if stamp == trusted:
                    return samples
                digest = file_sha256(utterance.audio)
            except OSError as error:
                raise UserError(f"{utterance.audio} cannot be read ({error.strerror}). Restore the file.") from None
            if digest != state.digest:
                raise UserError(
                    f"{utterance.audio} (utterance '{utterance.id}') has changed since this run checked the corpus. "
                    "Restore the file or leave it as it is now, and run the same command again."
                )
            # The file may have been restored only after it was read, so it is read again.
            trusted = self._later_stamps[utterance.audio] = stamp
