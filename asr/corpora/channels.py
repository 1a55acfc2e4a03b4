"""Checks the channel of each utterance whose file has several, against how loud each is during that utterance."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import soundfile

from asr.audio.channels import ChannelLevels
from asr.audio.members import file_of, openable
from asr.audio.probe import QUIET_CHANNEL, Probe
from asr.audio.sndfile import SequentialFile, explain, read_blocks
from asr.corpora.probe_store import short_hash
from asr.errors import UserError, some
from asr.integrity import Stamp
from asr.memos import read_shared_memo, write_shared_memo
from asr.processes import map_files

FORMAT = 1  # of the memo, in whose name it stands
_SILENT_CHANNEL = 0.01  # a channel with less than this fraction of another's energy is taken to hold no speech


class Take(NamedTuple):
    """An utterance in a file of several channels. Its times are in seconds."""

    id: str
    probe: Probe
    start: float
    duration: float
    channel: int
    is_named: bool  # whether the user has named the channel
    is_segment: bool  # whether the user has given times
    may_move: bool  # to a channel that is over 10 dB louder during it


class _Heard(NamedTuple):
    """What a file was found to hold."""

    sides: list[int]  # the channels that have sound of their own
    energies: list[list[float]]  # of each channel, for each span that was asked about


def check_channels(takes: Sequence[Take], store: Path) -> tuple[dict[str, int], list[str]]:
    """Return the utterances that belong on another channel, with that channel, and warnings."""
    by_file: dict[Probe, list[Take]] = defaultdict(list)
    for take in takes:
        by_file[take.probe].append(take)
    moved = {}
    silent, unsure, one_sided = [], [], []
    for file_takes, heard in zip(by_file.values(), _hear_all(by_file, store), strict=True):
        for take, energies in zip(file_takes, heard.energies, strict=True):
            loudest = max(energies)
            own = energies[take.channel]
            if take.may_move and own < QUIET_CHANNEL * loudest:
                moved[take.id] = energies.index(loudest)
            elif own < _SILENT_CHANNEL * loudest:
                silent.append(take.id)
            elif len(heard.sides) > 1 and not take.is_named:
                rivals = [energies[side] for side in heard.sides if side != take.channel]
                if not take.is_segment:
                    one_sided.append(take.id)
                elif max(rivals) > QUIET_CHANNEL * own:
                    unsure.append(take.id)
    return moved, _warnings(list(moved), silent, unsure, one_sided)


def _warnings(moved: list[str], silent: list[str], unsure: list[str], one_sided: list[str]) -> list[str]:
    how_to_name = "Name each one's channel, in its row or in reco2file_and_channel."
    findings = [
        (moved, "name no channel, and are read from the one that is over 10 dB louder during them", ""),
        (
            silent,
            "are read from a channel that is silent, or over 20 dB below another",
            "Check their channels, which count from 0, and corpus.channel.",
        ),
        (unsure, "name no channel while two speakers on different channels are about as loud", how_to_name),
        (
            one_sided,
            "take a whole file with a speaker on each channel, of whom only one is heard",
            "Give each speaker rows of their own, with their channel.",
        ),
    ]
    return [f"{len(ids)} utterance(s) {what}: {some(ids)}. {cure}".strip() for ids, what, cure in findings if ids]


_Request = tuple[Probe, list[tuple[float, float]]]  # a file, and the start and the end of each span


def _hear_all(by_file: dict[Probe, list[Take]], store: Path) -> list[_Heard]:
    """Read each file through, unless the same spans of the same files have been measured before."""
    if not by_file:
        return []
    requests = [(probe, [(take.start, take.start + take.duration) for take in own]) for probe, own in by_file.items()]
    key: list[Any] = [FORMAT, requests, [Stamp.of(file_of(probe.path)) for probe in by_file]]
    memo = store / f"channels_{short_hash(key)}.json"
    stored = read_shared_memo(memo)
    if stored:
        return [_Heard(*fields) for fields in stored["files"]]
    has_mp3 = any(probe.path.lower().endswith(".mp3") for probe in by_file)
    heard = map_files("comparing channels", _hear, requests, is_noisy=has_mp3)
    write_shared_memo(memo, {"files": heard})
    return heard


def _hear(request: _Request) -> _Heard:
    probe, spans = request
    try:
        with SequentialFile(openable(probe.path)) as file:
            levels = ChannelLevels(read_blocks(file, "float32"), probe.sample_rate, probe.channels)
    except soundfile.LibsndfileError as error:
        raise UserError(f"{probe.path} cannot be read: {explain(error)}. Restore the file.") from None
    return _Heard(levels.sides(probe.main_channel), [levels.energy(*span).tolist() for span in spans])
