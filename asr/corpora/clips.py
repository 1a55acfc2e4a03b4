"""The utterances of a user's corpus that have passed every check, and their form as lhotse cuts."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import overload

from lhotse import MonoCut, SupervisionSegment

from asr.audio.probe import Probe
from asr.data.manifests import make_recording
from asr.data.utterance import Utterance


@dataclass(slots=True)
class Clip:
    """An utterance that has passed every check. Its text is normalised, and its times are in seconds."""

    id: str
    text: str
    speaker: str | None
    recording: str
    probe: Probe
    start: float
    duration: float
    channel: int
    source: int = 0  # the place of its manifest or folder among those that were joined with +

    def utterance(self) -> Utterance:
        speaker = self.speaker or self.id
        return Utterance(self.id, self.text, speaker, self.probe.path, self.start, self.duration, self.channel)

    def cut(self) -> MonoCut:
        probe = self.probe
        recording = make_recording(self.recording, probe.path, probe.channels, probe.sample_rate, probe.samples)
        supervision = SupervisionSegment(
            self.id, recording.id, 0.0, self.duration, self.channel, text=self.text, speaker=self.speaker
        )
        return MonoCut(self.id, self.start, self.duration, self.channel, [supervision], recording=recording)


class CutsOfClips(Sequence[MonoCut]):
    """Makes each cut when it is asked for, since it takes several times the memory of its clip."""

    def __init__(self, clips: Sequence[Clip]) -> None:
        self._clips = clips

    def __len__(self) -> int:
        return len(self._clips)

    def __iter__(self) -> Iterator[MonoCut]:
        return map(Clip.cut, self._clips)

    @overload
    def __getitem__(self, index: int) -> MonoCut: ...

    @overload
    def __getitem__(self, index: slice) -> "CutsOfClips": ...

    def __getitem__(self, index: int | slice) -> "MonoCut | CutsOfClips":
        return CutsOfClips(self._clips[index]) if isinstance(index, slice) else self._clips[index].cut()
