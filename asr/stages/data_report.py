"""Reports what the data holds, before any training: in data_report.txt for people, and as JSON for programs.

Every utterance that the corpus names is either kept, or listed with the reason.
"""

import contextlib
import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import combinations
from typing import Any

import numpy as np

from asr.data.utterance import SETS, Utterance
from asr.errors import UserError, some
from asr.families import Lang
from asr.families.base import Spelling
from asr.memos import read_shared_memo, write_shared_memo
from asr.progress import note, warn
from asr.runs.cache import fingerprint
from asr.stages import prepare, watching
from asr.stages.context import Context

VERSION = 2
_LISTED_WORDS = 50
_SHARED_TEXT_WORDS = 4  # shorter transcripts are alike by chance


@dataclass
class _Tally:
    """The kept utterances of one set, summed up, and the id and the reason of each one that is set aside."""

    seconds: list[float] = field(default_factory=list)
    speakers: set[str] = field(default_factory=set)
    texts: Counter[int] = field(default_factory=Counter)  # by their hashes, which take less memory
    words: Counter[str] = field(default_factory=Counter)
    aside: list[list[str]] = field(default_factory=list)


def write(context: Context, lang: Lang) -> None:
    """Write the report and print its summary. The figures are counted again only if their inputs have changed."""
    folder = context.folder
    data = prepare.training_data(context)
    if folder.can_resume() and folder.read_info().get("training_data") != data:
        return  # training will refuse these data, and the report stays that of the model
    report = {}
    with contextlib.suppress(OSError, UserError):
        report = folder.read_data_report()
    key = _key(context, data)
    if report.get("key") != key:
        report = _shared_report(context, lang, key)
    path = folder.write_data_report(report, [*_summary(report), *_details(report)])
    note("\n".join(_summary(report)))
    count = sum(map(len, report["set_aside"].values()))
    if count:
        note(f"{count} utterances are set aside; {path} gives each one's reason")
    for pair, shared in report["overlap"].items():
        if shared["speakers"]:
            warn(f"{pair} share {len(shared['speakers'])} speakers: {some(shared['speakers'])}")


def _shared_report(context: Context, lang: Lang, key: str) -> dict[str, Any]:
    """Count the figures. Those of a large corpus are kept in the cache, for other runs on the same data."""
    memo = context.cache_dir / "digests" / f"report-{key}.json"
    stored = read_shared_memo(memo)
    if stored and stored.get("checksum") == fingerprint(stored.get("report")):
        return dict(stored["report"])
    report: dict[str, Any] = {"key": key} | _report(context, context.family.spelling(lang))
    if sum(figures["utterances"] for figures in report["sets"].values()) > watching.LARGE:
        write_shared_memo(memo, {"report": report, "checksum": fingerprint(report)})
    return report


def _key(context: Context, training_data: dict[str, str]) -> str:
    """Return a fingerprint of all that the report's figures depend on."""
    settings = context.settings
    train = settings.train
    data = fingerprint([VERSION, prepare.entry(context).key, training_data, train.min_seconds, train.max_seconds])
    sections = [settings.values[name] for name in ("units", "lang", "model")]
    if settings.encoder:
        sections.append(settings.values["encoder"])
    if "_target_" in settings.values["features"]:  # another front end may have another frame shift
        sections.append(settings.values["features"])
    return fingerprint([data, *sections, train.init_from])


def _reason_to_set_aside(context: Context, spelling: Spelling, utterance: Utterance, words: list[str]) -> str | None:
    """Return why training leaves an utterance out, or None if it does not."""
    train = context.settings.train
    seconds = utterance.duration
    if seconds < train.min_seconds:
        return f"lasts {seconds:.2f} s, under train.min_seconds={train.min_seconds:g}"
    if seconds > train.max_seconds:
        return f"lasts {seconds:.2f} s, over train.max_seconds={train.max_seconds:g}"
    if spelling.frames_per_label:
        frames = math.ceil(round(seconds / context.settings.features.frame_shift) / spelling.frames_per_label)
        labels = sum(spelling.labels(word)[0] for word in words)
        if labels > frames:
            return f"has {frames} frames for {labels} labels, so the loss leaves it out"
    return None


def _tally(context: Context, name: str, spelling: Spelling, aside: list[list[str]]) -> _Tally:
    tally = _Tally(aside=list(aside))
    for each in prepare.utterances(context, name):
        words = spelling.split(each.text)
        reason = _reason_to_set_aside(context, spelling, each, words) if name == "train" else None
        if reason:
            tally.aside.append([each.id, reason])
            continue
        tally.seconds.append(each.duration)
        tally.words.update(words)
        if each.speaker != each.id:  # the id stands in for a missing speaker label
            tally.speakers.add(each.speaker)
        if len(words) >= _SHARED_TEXT_WORDS:
            tally.texts[hash(each.text)] += 1
    return tally


def _report(context: Context, spelling: Spelling) -> dict[str, Any]:
    listed = prepare.set_aside(context)
    tallies = {name: _tally(context, name, spelling, listed.get(name, [])) for name in SETS}
    listed |= {name: sorted(tally.aside) for name, tally in tallies.items()}
    prepared = prepare.entry(context).result()
    audio = prepared.get("shared_audio", {})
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
        "warnings": prepared["warnings"],
    }


def _figures(tally: _Tally, trained: Counter[str], spelling: Spelling) -> dict[str, Any]:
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
        words = figures["commonest_unknown_words"]
        if words:
            yield f"\nCommonest words of {name} that train lacks"
            yield "  " + ", ".join(f"{word} ({count}×)" for word, count in words.items())
    if report["warnings"]:
        yield "\nWarnings"
        yield from (f"  {warning}" for warning in report["warnings"])
    for name, rows in report["set_aside"].items():
        if rows:
            yield f"\nSet aside from {name}"
            yield from (f"  {row['id']}: {row['reason']}" for row in rows)
