"""Write the demo corpus into local/demo_data with eSpeak NG (made with 1.51): python -m asr.local.synthesise_demo

Each voice is one Opus file; utterances.tsv says where its sentences lie. No voice and no sentence is in two sets.
"""

import io
import random
import subprocess
from pathlib import Path

import numpy as np
import soundfile
import torch
from numpy.typing import NDArray

from asr.audio.resampling import resample

SAMPLE_RATE = 16000
FOLDER = Path(__file__).with_name("demo_data")
VOICES = {
    "train": "m1 m2 m4 m5 m7 m8 f1 f3 f5 adam Andy Annie aunty belinda david edward john linda max steph",
    "dev": "m6 f4 paul Denis",
    "test": "m3 f2 robert anika",
}
SENTENCES_PER_VOICE = {"train": 36, "dev": 30, "test": 36}
ACCENTS = ("en-us", "en")  # under the name en-gb, eSpeak ignores the voice
SLOTS = {
    "digit": "zero one two three four five six seven eight nine",
    "colour": "red green blue white yellow orange",
    "thing": "box ball lamp chair table basket",
    "verb": "move push lift find",
    "way": "left right up down forward back",
    "room": "kitchen garden office garage",
    "end": "now please again slowly",
}
PATTERNS = (
    "verb the colour thing way",
    "verb thing digit end",
    "call digit digit digit digit",
    "go way to the room end",
    "open room door digit",
    "take digit digit steps way",
    "paint the room thing colour",
)


def new_sentence(draw: random.Random, used: set[str]) -> str:
    """Draw a sentence that is not yet in `used`, and add it there."""
    while True:
        sentence = " ".join(draw.choice(SLOTS.get(slot, slot).split()) for slot in draw.choice(PATTERNS).split())
        if sentence not in used:
            used.add(sentence)
            return sentence


def speak(sentence: str, voice: str, draw: random.Random) -> NDArray:
    """Synthesise a sentence with a random accent, speed, pitch, volume and noise level."""
    style = [
        "-v",
        f"{draw.choice(ACCENTS)}+{voice}",
        "-s",
        str(draw.randint(145, 185)),
        "-p",
        str(draw.randint(35, 65)),
    ]
    wav = subprocess.run(["espeak-ng", *style, "-z", "--stdout", sentence], check=True, capture_output=True).stdout
    samples, espeak_sample_rate = soundfile.read(io.BytesIO(wav), dtype="float32")
    speech = resample(torch.from_numpy(samples), espeak_sample_rate, SAMPLE_RATE).numpy()
    speech = np.pad(speech * draw.uniform(0.3, 0.7) / np.abs(speech).max(), SAMPLE_RATE // 8)
    speech = np.pad(speech, (0, -len(speech) % (SAMPLE_RATE // 100)))
    # A noise floor, since no microphone records digital silence.
    return speech + np.random.default_rng(draw.getrandbits(32)).normal(0, draw.uniform(3e-4, 2e-3), len(speech))


def main() -> None:
    draw = random.Random(0)
    used: set[str] = set()
    rows = ["id\tset\tvoice\tstart\tduration\ttext"]
    FOLDER.mkdir(exist_ok=True)
    for part, voices in VOICES.items():
        for voice in voices.split():
            name = voice.lower()
            clips = []
            start = 0
            for index in range(SENTENCES_PER_VOICE[part]):
                sentence = new_sentence(draw, used)
                clips.append(speak(sentence, voice, draw))
                span = f"{start / SAMPLE_RATE:.2f}\t{len(clips[-1]) / SAMPLE_RATE:.2f}"
                rows.append(f"{name}-{index:03}\t{part}\t{name}\t{span}\t{sentence}")
                start += len(clips[-1])
            audio = np.concatenate(clips)
            soundfile.write(FOLDER / f"{name}.opus", audio, SAMPLE_RATE, "OPUS", format="OGG", compression_level=0.955)
    (FOLDER / "utterances.tsv").write_text("\n".join(rows) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main()
