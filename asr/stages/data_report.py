"""What the data holds, before any training: data_report.txt for people and data_report.json for programs.

Every utterance that the corpus names is either kept, or listed with the reason.
"""

import contextlib
import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cache
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np

from asr.data.utterance import SETS, Utterance
from asr.errors import UserError, some
from asr.features.fbank import FRAME_SHIFT
from asr.files import read_json, write_json, write_text
from asr.graphs.chain_lang import ChainLang
from asr.models.chain import SUBSAMPLING
from asr.progress import note, warn
from asr.stages import prepare
from asr.stages.cache import fingerprint
from asr.stages.context import Context
from asr.stages.families import family_of
from asr.text.units import UNKNOWN
from asr.training.checkpoints import has_begun

FORMAT = 1
_LISTED_WORDS = 50
_SHARED_TEXT_WORDS = 4  # shorter transcripts are alike by chance


class _Spelling(NamedTuple):
    """A model's units, as far as the report needs them."""

    kind: str
    symbols: list[str]
    split: Callable[[str], list[str]]  # a transcript into words
    labels: Callable[[str], tuple[int, bool]]  # the fewest that a word takes, and whether the units can spell it
    label_frames: int | None  # feature frames that a label needs, if there is such a bound


@dataclass
class _Tally:
    seconds: list[float] = field(default_factory=list)
    speakers: set[str] = field(default_factory=set)
    texts: Counter[str] = field(default_factory=Counter)
    words: Counter[str] = field(default_factory=Counter)
    aside: list[list[str]] = field(default_factory=list)


def write(context: Context, lang: Any) -> None:
    folder, train = context.folder, context.settings.train
    data = family_of(context).training_data()
    if has_begun(folder.checkpoints) and folder.read_info().get("training_data") != data:
        return  # training will refuse these data, and the report stays that of the model
    path, report = folder.path / "data_report.json", {}
    key = fingerprint([FORMAT, prepare.entry(context).key, data, train.min_seconds, train.max_seconds])
    key = fingerprint([key, *(context.settings.values[name] for name in ("units", "lang", "model")), train.init_from])
    with contextlib.suppress(OSError, UserError):
        report = read_json(path)
    if report.get("key") != key:
        report = {"format": FORMAT, "key": key} | _report(context, _spelling(context, lang))
        write_json(path, report)
    write_text(text := path.with_suffix(".txt"), "\n".join([*_summary(report), *_details(report)]) + "\n")
    note("\n".join(_summary(report)))
    if count := sum(map(len, report["set_aside"].values())):
        note(f"{count} utterances are set aside; {text} gives each one's reason")
    for pair, shared in report["overlap"].items():
        if shared["speakers"]:
            warn(f"{pair} share {len(shared['speakers'])} speakers: {some(shared['speakers'])}")


def _spelling(context: Context, lang: Any) -> _Spelling:
    if isinstance(lang, ChainLang):
        pronouncer = lang.pronouncer

        def phones(word: str) -> tuple[int, bool]:
            variants = pronouncer.variants(word)
            return min(map(len, variants), default=1), bool(variants)

        kind = "letters" if pronouncer.spells and context.settings.lang.lexicon != "words" else "phones"
        return _Spelling(kind, pronouncer.phones[1:], pronouncer.split, cache(phones), SUBSAMPLING)

    def tokens(word: str) -> tuple[int, bool]:
        ids = lang.units.encode(word)
        return len(ids), UNKNOWN not in ids

    model = context.settings.model
    bound = getattr(model, "subsampling", None) if getattr(model, "monotonic", False) else None
    return _Spelling(lang.units.kind, lang.units.symbols, str.split, cache(tokens), bound)


def _reason_to_leave(context: Context, spelling: _Spelling, utterance: Utterance, words: list[str]) -> str | None:
    train, seconds = context.settings.train, utterance.duration
    if seconds < train.min_seconds:
        return f"lasts {seconds:.2f} s, under train.min_seconds={train.min_seconds:g}"
    if seconds > train.max_seconds:
        return f"lasts {seconds:.2f} s, over train.max_seconds={train.max_seconds:g}"
    if spelling.label_frames:
        frames = math.ceil(round(seconds / FRAME_SHIFT) / spelling.label_frames)
        if (labels := sum(spelling.labels(word)[0] for word in words)) > frames:
            return f"has {frames} frames for {labels} labels, so the loss leaves it out"
    return None


def _tally(context: Context, name: str, spelling: _Spelling, aside: list[list[str]]) -> _Tally:
    tally = _Tally(aside=list(aside))
    for each in prepare.utterances(context, name):
        words = spelling.split(each.text)
        if name == "train" and (reason := _reason_to_leave(context, spelling, each, words)):
            tally.aside.append([each.id, reason])
            continue
        tally.seconds.append(each.duration)
        tally.words.update(words)
        if each.speaker != each.id:  # which stands in for a missing label
            tally.speakers.add(each.speaker)
        if len(words) >= _SHARED_TEXT_WORDS:
            tally.texts[each.text] += 1
    return tally


def _report(context: Context, spelling: _Spelling) -> dict[str, Any]:
    listed = prepare.set_aside(context)
    tallies = {name: _tally(context, name, spelling, listed.get(name, [])) for name in SETS}
    listed |= {name: sorted(tally.aside) for name, tally in tallies.items()}
    audio = prepare.entry(context).result().get("shared_audio", {})
    return {
        "normalisation": context.settings.corpus.normalisation(),
        "units": {"kind": spelling.kind, "count": len(spelling.symbols), "symbols": spelling.symbols},
        "sets": {name: _figures(tally, tallies["train"].words, spelling) for name, tally in tallies.items()},
        "overlap": {
            f"{first} and {second}": {
                "audio": audio.get(f"{second} are also in {first}"),
                "transcripts": sum(n for text, n in tallies[second].texts.items() if text in tallies[first].texts),
                "speakers": sorted(tallies[first].speakers & tallies[second].speakers),
            }
            for first, second in combinations(SETS, 2)
        },
        "set_aside": {name: [{"id": key, "reason": reason} for key, reason in rows] for name, rows in listed.items()},
    }


def _figures(tally: _Tally, trained: Counter[str], spelling: _Spelling) -> dict[str, Any]:
    unknown = Counter({word: count for word, count in tally.words.items() if word not in trained})
    lengths = np.quantile(tally.seconds or [0], [0, 0.5, 0.99, 1]).round(3).tolist()
    return {
        "utterances": len(tally.seconds) + len(tally.aside),
        "kept": len(tally.seconds),
        "set_aside": len(tally.aside),
        "hours": round(sum(tally.seconds) / 3600, 6),
        "speakers": len(tally.speakers) or None,
        "seconds": dict(zip(("shortest", "median", "99%", "longest"), lengths, strict=True)),
        "words": tally.words.total(),
        "vocabulary": len(tally.words),
        "unknown_words": unknown.total(),
        "commonest_unknown_words": dict(unknown.most_common(_LISTED_WORDS)),
        "words_without_units": sum(count for word, count in tally.words.items() if not spelling.labels(word)[1]),
    }


def _summary(report: dict[str, Any]) -> Iterator[str]:
    columns: dict[str, Callable[[dict[str, Any]], object]] = {
        "utterances in": lambda each: each["utterances"],
        "  kept": lambda each: each["kept"],
        "  set aside": lambda each: each["set_aside"],
        "hours": lambda each: f"{each['hours']:.3f}",
        "speakers": lambda each: each["speakers"] or "unlabelled",
        "shortest, s": lambda each: f"{each['seconds']['shortest']:.2f}",
        "median, s": lambda each: f"{each['seconds']['median']:.2f}",
        "longest, s": lambda each: f"{each['seconds']['longest']:.2f}",
        "words": lambda each: each["words"],
        "  different": lambda each: each["vocabulary"],
        "  unknown to train": lambda each: each["unknown_words"],
        "  without units": lambda each: each["words_without_units"],
    }
    yield f"{'data report':20}" + "".join(f"{name:>12}" for name in SETS)
    for label, value in columns.items():
        yield f"{label:20}" + "".join(f"{value(report['sets'][name]):>12}" for name in SETS)
    yield "units: {count} ({kind})".format(**report["units"])
    settings = " ".join(f"corpus.{key}={value}" for key, value in report["normalisation"].items())
    yield f"text normalisation: {settings or 'none'}"


def _details(report: dict[str, Any]) -> Iterator[str]:
    yield "\nOverlap"
    for pair, shared in report["overlap"].items():
        audio = "" if shared["audio"] is None else f"{shared['audio']} utterances with the same audio, "
        texts = f"{shared['transcripts']} with the same transcript of {_SHARED_TEXT_WORDS} or more words"
        yield f"  {pair}: {audio}{texts}, {len(shared['speakers'])} speakers"
    for name, figures in report["sets"].items():
        if words := figures["commonest_unknown_words"]:
            yield f"\nCommonest words of {name} that train lacks"
            yield "  " + ", ".join(f"{word} ({count}×)" for word, count in words.items())
    for name, rows in report["set_aside"].items():
        if rows:
            yield f"\nSet aside from {name}"
            yield from (f"  {row['id']}: {row['reason']}" for row in rows)
