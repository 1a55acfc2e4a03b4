"""A few short utterances in the layouts of AN4 and LibriSpeech.

They are real speech from those corpora where ../shared holds them, and otherwise the demo's synthetic speech.
"""

import csv
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import soundfile
from support import ROOT

REAL_DATA = ROOT.parent / "shared/data"
SPEAKERS = 5  # the last is for test, and the one before it for dev
UTTERANCES = 3  # of each speaker


class Clip(NamedTuple):
    speaker: str
    text: str
    file: Path
    start: float = 0.0
    duration: float | None = None

    def write(self, path):
        samples, sample_rate = soundfile.read(self.file)
        end = None if self.duration is None else round((self.start + self.duration) * sample_rate)
        path.parent.mkdir(parents=True, exist_ok=True)
        soundfile.write(path, samples[round(self.start * sample_rate) : end], sample_rate)


def _demo_clips():
    folder = ROOT / "local/demo_data"
    for row in csv.DictReader((folder / "utterances.tsv").read_text().splitlines(), delimiter="\t"):
        voice = row["voice"]
        yield Clip(voice, row["text"].upper(), folder / f"{voice}.opus", float(row["start"]), float(row["duration"]))


def _an4_clips(root):
    files = {path.stem: path for path in root.glob("wav/*/*/*")}
    for line in (root / "etc/an4_train.transcription").read_text().splitlines():
        *words, name = line.replace("<s>", "").replace("</s>", "").split()
        yield Clip(name.split("-")[1], " ".join(words), files[name.strip("()")])


def _librispeech_clips(root):
    for transcript in root.glob("train-clean-5/*/*/*.trans.txt"):
        files = {path.stem: path for path in transcript.parent.iterdir()}
        for line in transcript.read_text().splitlines():
            name, text = line.split(maxsplit=1)
            yield Clip(name.split("-")[0], text, files[name])


def _shortest(clips):
    """Return a list of short clips for each of a few speakers, since the interpreter's time goes by the frames."""
    by_speaker = defaultdict(list)
    for clip in sorted(clips, key=lambda clip: (len(clip.text), clip)):
        by_speaker[clip.speaker].append(clip)
    choices = [own[:UTTERANCES] for own in by_speaker.values() if len(own) >= UTTERANCES]
    return sorted(choices, key=lambda own: len(own[-1].text))[:SPEAKERS]


def write_an4(root):
    """Write the corpus, and return the overrides that choose it."""
    real = REAL_DATA / "an4"
    speakers = _shortest(_an4_clips(real) if real.exists() else _demo_clips())
    (root / "etc").mkdir(parents=True)
    if real.exists():
        lexicon = (real / "etc/an4.dic").read_text()
    else:
        words = {word for own in speakers for clip in own for word in clip.text.split()}
        lexicon = "".join(f"{word} {' '.join(word)}\n" for word in sorted(words))
    (root / "etc/an4.dic").write_text(lexicon)
    for part, members in ("train", speakers[:-1]), ("test", speakers[-1:]):
        clips = {f"an{index}-{clip.speaker}-b": clip for own in members for index, clip in enumerate(own)}
        for name, clip in clips.items():
            clip.write(root / "wav" / part / f"{name}.wav")
        lines = [f"{clip.text} ({name})\n" for name, clip in clips.items()]
        (root / f"etc/an4_{part}.transcription").write_text("".join(lines))
    return [f"corpus.root={root}"]


def write_librispeech(root):
    """Write the corpus, and return the overrides that choose it."""
    real = REAL_DATA / "librispeech/LibriSpeech"
    speakers = _shortest(_librispeech_clips(real) if real.exists() else _demo_clips())
    parts = [*["train-clean-5"] * (SPEAKERS - 2), "dev-clean", "test-clean"]
    for speaker, (part, own) in enumerate(zip(parts, speakers, strict=True)):
        folder = root / part / str(speaker) / "1"
        clips = {f"{speaker}-1-{index:04}": clip for index, clip in enumerate(own)}
        for name, clip in clips.items():
            clip.write(folder / f"{name}.flac")
        (folder / f"{speaker}-1.trans.txt").write_text("".join(f"{name} {clip.text}\n" for name, clip in clips.items()))
    return [f"corpus.root={root}", "corpus.train=train-clean-5"]
