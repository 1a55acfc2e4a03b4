"""What hotwords gain on rare words, what they cost on the others, and how much they slow beam search down.

The lists are those of Le et al., Interspeech 2021, for LibriSpeech: each line has an id, the text, its rare words, and
those plus distractors. Every utterance that has both audio and a line is decoded with its own list.
"""

import argparse
import json
import random
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import cast

import torch
from timing import header
from torch import Tensor

from asr.audio.recordings import open_file
from asr.audio.resampling import resampled
from asr.data.batch import Padded
from asr.families.trained import TrainedRun
from asr.files import read_lines
from asr.models.transducer import Transducer
from asr.ops.wide_products import fast_wide_products
from asr.scoring.rare_words import read_rare_words, split_errors
from asr.search import DecodeSettings
from asr.search.beam import BeamSearch
from asr.search.hotwords import Hotwords
from asr.text.normalise import Normaliser
from asr.text.transducer_lang import Lang
from asr.text.units import Units

BATCH = 32
MANY_PHRASES = 1000


@torch.no_grad()
def encode(run: TrainedRun, model: Transducer, files: Mapping[str, Path]) -> dict[str, Tensor]:
    features = run.settings.features
    front_end = features.build().to(run.device)
    encoded = {}
    for name, path in files.items():
        with open_file(path) as recording:
            blocks = resampled(recording.channel(None), recording.sample_rate, features.sample_rate)
            audio = Padded.of([torch.cat([torch.from_numpy(block) for block in blocks])]).to(run.device)
        with fast_wide_products(model):
            enc, frames, _ = model.encode(*front_end(audio.values, audio.lengths))
        encoded[name] = enc[0, : int(frames[0])]
    return encoded


def batches_of(encoded: Mapping[str, Tensor]) -> list[list[str]]:
    names = sorted(encoded, key=lambda name: len(encoded[name]))
    return [names[start : start + BATCH] for start in range(0, len(names), BATCH)]


def decode(
    model: Transducer,
    units: Units,
    encoded: Mapping[str, Tensor],
    settings: DecodeSettings,
    hotwords_of: Callable[[str], Hotwords] | None = None,
) -> dict[str, list[str]]:
    """Return each utterance's normalised words."""
    normalise = Normaliser(case="lower")
    found = {}
    for names in batches_of(encoded):
        batch = Padded.of([encoded[name] for name in names])
        scorers = [hotwords_of(name) for name in names] if hotwords_of else []
        limits = settings.beam, settings.max_symbols, settings.blank_penalty
        search = BeamSearch(model, len(names), batch.values.device, *limits, scorers)
        with fast_wide_products(model.joint):
            transcripts = search.whole(batch.values, batch.lengths)
        for name, tokens in zip(names, transcripts, strict=True):
            found[name] = normalise(" ".join(units.decode(tokens))).split()
    return found


def report_errors(model: Transducer, units: Units, encoded: Mapping[str, Tensor], settings: DecodeSettings, path: Path,
                  bonuses: Sequence[float]) -> None:  # fmt: skip
    rows = {row[0]: row for row in (line.split("\t") for _, line in read_lines(path))}
    rare_words = read_rare_words(path, encoded)

    def report(label: str, hotwords_of: Callable[[str], Hotwords] | None) -> None:
        found = decode(model, units, encoded, settings, hotwords_of)
        rare, other = split_errors({name: (rows[name][1].split(), found[name]) for name in found}, rare_words)
        print(f"{label:12} {rare.line('B-WER'):56} {other.line('U-WER')}", flush=True)

    def own_lists(bonus: float) -> Callable[[str], Hotwords]:
        return lambda name: Hotwords(json.loads(rows[name][3]), units, bonus)

    report("no hotwords", None)
    for bonus in bonuses:
        report(f"bonus {bonus:g}", own_lists(bonus))


def report_time(
    model: Transducer, units: Units, encoded: Mapping[str, Tensor], settings: DecodeSettings, phrases: list[str]
) -> None:
    """Time the search of the middle batch, in processor time. That with hotwords includes preparing them."""
    batches = batches_of(encoded)
    part = {name: encoded[name] for name in batches[(len(batches) - 1) // 2]}
    started = time.process_time()
    decode(model, units, part, settings)
    without = time.process_time() - started
    hotwords = Hotwords(phrases, units, settings.hotword_bonus)
    decode(model, units, part, settings, lambda _: hotwords)
    with_them = time.process_time() - started - without
    print(
        f"search of {len(part)} utterances: {without:.2f} s without hotwords, {with_them:.2f} s with {len(phrases):,}"
    )
    print(f"that is {with_them / without:.2f} times as long")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, metavar="EXP_DIR", help="a transducer")
    parser.add_argument("audio", type=Path, metavar="DIR", help="a part of LibriSpeech, with a file for each id")
    parser.add_argument("lists", type=Path, metavar="FILE", help="such as test-clean.biasing_100.tsv")
    parser.add_argument("--bonus", type=float, nargs="+", default=[DecodeSettings().hotword_bonus])
    parser.add_argument("--encoded", type=Path, metavar="FILE", help="keep the encoder's output here, or reuse it")
    parser.add_argument("--set", nargs="+", default=[], metavar="KEY=VALUE", help="overrides, such as decode.beam=8")
    options = parser.parse_args()
    run = TrainedRun(options.run, ["decode=beam", *options.set])
    lang, model, _ = run.load()
    assert isinstance(model, Transducer), "hotwords need a transducer"
    units = cast(Lang, lang).units
    lists = {row[0]: row[3] for row in (line.split("\t") for _, line in read_lines(options.lists))}
    if options.encoded and options.encoded.exists():
        encoded = torch.load(options.encoded, run.device)
    else:
        encoded = encode(run, model, {path.stem: path for path in options.audio.rglob("*") if path.stem in lists})
        if options.encoded:
            torch.save(encoded, options.encoded)
    settings = run.settings.decode
    print(f"{header()}; {len(encoded)} utterances, beam {settings.beam}", flush=True)
    report_errors(model, units, encoded, settings, options.lists, options.bonus)
    phrases = sorted({phrase for name in encoded for phrase in json.loads(lists[name])})
    report_time(model, units, encoded, settings, random.Random(0).sample(phrases, min(MANY_PHRASES, len(phrases))))


if __name__ == "__main__":
    main()
