import numpy as np
import soundfile
from support import TONES, write_tone_corpus

# Overrides with which a model learns 100 `tone_sentences` in seconds, whatever the seed.
LEARN = [
    "model.width=32", "model.bottleneck=16", "model.channels=4", "model.dilations=[1,2]", "model.dropout=0",
    "augment=none", "optim.lr=0.01", "train.global_batch=8", "train.epochs=16", "train.validate_epochs=16",
]  # fmt: skip
TRANSDUCER = ["model.joint_width=16", "loss.ctc_units=tokens", "loss.ramp=0.4"]
LEARN_STREAMING = [
    "encoder.width=32", "encoder.bottleneck=16", "encoder.channels=4", "encoder.dilations=[1,2]", "encoder.dropout=0",
    "encoder.look_ahead=3", "model.joint_width=16", "augment=none", "optim=adam", "optim.lr=0.01",
    "optim.weight_decay=0.1",
    "loss.ctc_units=tokens", "loss.ramp=0.4", "train.epochs=16", "train.validate_epochs=16",
]  # fmt: skip


def tones(words, pauses=(0.05, 0.1, 0.1, 0.05), seed=0):
    """Words of 0.2 s between these pauses, at 16 kHz. Returns the samples and each word's start."""
    parts = [np.zeros(int(16000 * pauses[0]))]
    for word, pause in zip(words, pauses[1:], strict=True):
        parts += [0.3 * np.sin(2 * np.pi * TONES[word] * np.arange(3200) / 16000), np.zeros(int(16000 * pause))]
    samples, starts = np.concatenate(parts), np.cumsum(list(map(len, parts)))[:-1:2] / 16000
    return samples + np.random.default_rng(seed).normal(0, 0.01, len(samples)), starts


def tone_sentences(count):
    draw = np.random.default_rng(1)
    for seed in range(1, count + 1):
        words = draw.choice(list(TONES), draw.integers(1, 4)).tolist()
        yield words, tones(words, draw.uniform(0.04, 0.2, len(words) + 1), seed)[0]


def write_learnable_corpus(folder):
    """Write the tone corpus to folder/corpus, with enough further sentences for a model to learn the words."""
    write_tone_corpus(folder / "corpus", short_test_clips=[0, 640])
    with (folder / "corpus/etc/an4_train.transcription").open("a") as transcripts:
        for number, (words, samples) in enumerate(tone_sentences(100)):
            soundfile.write(folder / f"corpus/wav/train/more{number}-a-b.wav", samples, 16000)
            transcripts.write(f"{' '.join(words)} (more{number}-a-b)\n")
