"""Small corpora as users bring them. Each word is a tone."""

import numpy as np
import soundfile
from asr.local.custom import Custom

from asr.compose import compose

PITCHES = {"one": 400, "two": 900, "go": 2000, "seventeen": 1400, "один": 400, "два": 900}
TINY = ["model.width=16", "model.bottleneck=8", "model.channels=2", "model.dilations=[1]"]


def speak(path, text="one", rate=16000, word_seconds=0.3, **options):
    times = np.arange(round(word_seconds * rate)) / rate
    audio = np.concatenate([0.3 * np.sin(2 * np.pi * PITCHES.get(word, 600) * times) for word in text.split()])
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(
        path, audio + np.random.default_rng(list(path.name.encode())).normal(0, 0.01, len(audio)), rate, **options
    )
    return path


def write_folder(root, words=("one", "two", "go"), speakers=6, each=4, length=2, **options):
    """root/<speaker>/<id>.wav and .txt. Returns (id, path, text, speaker) of each."""
    draw, rows = np.random.default_rng(0), []
    for speaker in (f"s{number}" for number in range(speakers)):
        for name in (f"{speaker}-{number}" for number in range(each)):
            text = " ".join(draw.choice(words, length))
            path = speak(root / speaker / f"{name}.wav", text, **options)
            path.with_suffix(".txt").write_text(f"{text}\n", encoding="utf-8")
            rows.append((name, path, text, speaker))
    return rows


def survey(path, store, **settings):
    """The corpus at `path` as all three sets, so that nothing is held out."""
    given = dict.fromkeys(("train", "dev", "test"), str(path))
    return Custom(**given, reserve_test=False, **settings).survey(store)


def clips(path, store, **settings):
    return sorted(survey(path, store, **settings).sets["train"], key=lambda clip: clip.id)


def command(folder, family, *overrides, data="data", exp="run"):
    places = [f"corpus.train={folder / data}", f"cache_dir={folder / 'cache'}", f"exp_dir={folder / exp}"]
    return ["run", f"custom/{family}", *places, *overrides]


def settings_of(folder, family, *overrides):
    _, recipe, *given = command(folder, family, *overrides)
    return compose(recipe, given)
