"""Checks and sums up the table of a set that stage 1 has written. Audio is known by its content."""

from collections.abc import Iterator, Mapping
from itertools import combinations

from asr.audio.members import CHECKSUM_DIGITS, file_of, member_at
from asr.data.file_states import FileStates
from asr.data.utterance import SETS
from asr.data.utterance_table import UtteranceTable
from asr.errors import UserError, some
from asr.runs.cache import fingerprint_in_parts


def check(name: str, members: UtteranceTable, files: FileStates) -> None:
    """Refuse a set without any text, or with audio that is not among the corpus's files."""
    if not any(map(str.split, members.column("text"))):
        raise UserError(f"every transcript of the set '{name}' is empty. Check the corpus, or set corpus.{name}.")
    unlisted = [audio for audio in members.column("audio") if file_of(audio) not in files]
    if unlisted:
        raise UserError(f"the corpus's `inputs` must list its audio, and lacks {some(unlisted)}")


def fingerprint(members: UtteranceTable, files: FileStates) -> str:
    """Return a hash of a set, which stays the same when its files move."""
    records = (
        (each.id, each.text, each.speaker, _digest(each.audio, files), each.start, each.duration, each.channel)
        for each in members
    )
    return fingerprint_in_parts(records, list)


def size(members: UtteranceTable) -> dict[str, float]:
    """Count a set's utterances, speakers and seconds."""
    pairs = zip(members.column("speaker"), members.column("id"), strict=True)
    speakers = {speaker for speaker, name in pairs if speaker != name}  # the id stands in for a missing label
    return {"utterances": len(members), "speakers": len(speakers), "seconds": sum(members.durations.tolist())}


def shared_audio(sets: Mapping[str, UtteranceTable], files: FileStates) -> dict[str, int]:
    """Count, for each pair of sets, the utterances of the second whose audio is also in the first."""
    # They are compared by content: ids repeat between sets that share nothing, and a copy of a file has another name.
    sounds = {name: list(_sounds(sets[name], files)) for name in ("dev", "test")}
    in_others = {*sounds["dev"], *sounds["test"]}
    sounds["train"] = [sound for sound in _sounds(sets["train"], files) if sound in in_others]
    shared = {}
    for first, second in combinations(SETS, 2):
        in_first = set(sounds[first])
        shared[f"{second} are also in {first}"] = len([each for each in sounds[second] if each in in_first])
    return shared


def _sounds(members: UtteranceTable, files: FileStates) -> Iterator[tuple[str, float, int]]:
    return ((_digest(each.audio, files)[:CHECKSUM_DIGITS], each.start, each.channel) for each in members)


def _digest(audio: str, files: FileStates) -> str:
    member = member_at(audio)
    return member.checksum if member else files.digest(audio)
