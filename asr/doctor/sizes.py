"""The sizes at which the report tries each op: those of real recipes on a GPU, and smaller ones elsewhere."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from asr.graphs.chain_lang import ChainLang, LangSettings
from asr.graphs.pronouncer import Pronouncer
from asr.models.lstm import LstmTransducer
from asr.ops.kernels import Call
from asr.text.lexicon import Lexicon

MEL_BINS = 80
FRAMES_PER_LABEL = 3.8  # in LibriSpeech, with 1,024 word pieces and frames of 60 ms
_WORDS_PER_SENTENCE = 9


@dataclass(frozen=True)
class Sizes:
    """The defaults are those of MLPerf's RNN-T on LibriSpeech, and of Kaldi's TDNN-F on AISHELL."""

    batch: int = 64
    frames: int = 250  # of the transducer's encoder, at 60 ms
    chain_frames: int = 150  # of the chain model's output, at 30 ms
    width: int = 1024
    classes: int = 1024
    tdt_classes: int = 8193  # as in Parakeet
    sentences: int = 8000  # that the denominator graph is estimated from
    syllables: int = 1300
    samples: int = 267_200  # 16.7 s
    scored_pairs: int = 20_000
    step_batches: tuple[int, ...] = (32, 256)  # of the whole training step
    rounds: int = 5  # of each timing
    demo_overrides: tuple[str, ...] = ("train.checkpoint_steps=500",)
    demo_wer: float | None = 8.0  # the highest test WER that passes, in percent
    unwaited_steps: int = 5

    @property
    def transducer(self) -> LstmTransducer:
        """MLPerf's model at this width."""
        return LstmTransducer(width=self.width, predictor_width=self.width // 2, joint_width=self.width // 2)


SIZES = {
    "full": Sizes(),
    "small": Sizes(
        batch=4, frames=100, width=256, sentences=500, syllables=300, samples=80_000, scored_pairs=2000,
        tdt_classes=1025, step_batches=(4,), rounds=3,
        demo_overrides=("train.epochs=12", "train.checkpoint_steps=200"), demo_wer=25.0,
    ),
    # Only proves that every part runs. Its few training steps cannot reach a WER.
    "tiny": Sizes(
        batch=2, frames=6, chain_frames=8, width=32, classes=32, sentences=4, syllables=3, samples=400, scored_pairs=3,
        tdt_classes=33, step_batches=(2,), rounds=1, demo_wer=None, unwaited_steps=1,
        demo_overrides=(
            "train.max_steps=8", "train.checkpoint_steps=1", "train.global_batch=1", "train.workers=0",
            "corpus.train=dev", "corpus.test=dev", "features.num_mel_bins=23", "kernels.edit_distance=torch",
            "model.width=16", "model.bottleneck=8", "model.channels=2", "model.dilations=[1]", "model.joint_width=16",
        ),
    ),
}  # fmt: skip


def op_call(op: str, sizes: Sizes) -> Call:
    """Return the call at which the report tries an op."""
    if op.startswith("lfmmi"):
        return _lfmmi_call(op, sizes)
    if op == "optimizer":
        with torch.device("meta"):
            model = sizes.transducer.build(MEL_BINS, sizes.classes, 0)
        return Call(op, {"rule": "Lamb", "shapes": [tuple(param.shape) for param in model.parameters()]})
    labels = round(sizes.frames / FRAMES_PER_LABEL)
    sequences = {"batch": sizes.batch, "frames": sizes.frames}
    transcripts = sequences | {"labels": labels, "classes": sizes.classes}
    joint = transcripts | {"width": sizes.width // 2, "dropout": 0.3}
    by_op: dict[str, Mapping[str, object]] = {
        "joint_rnnt": joint | {"monotonic": False},
        "joint_tdt": joint | {"classes": sizes.tdt_classes, "durations": (0, 1, 2, 3, 4), "sigma": 0.02},
        "ctc": transcripts,
        "lstm": sequences | {"inputs": 2 * sizes.width, "width": sizes.width, "layers": 3, "dropout": 0.1},
        "norm_block": sequences | {"width": sizes.width, "relu": True, "bypass": True},
        "resample": {"batch": sizes.batch, "samples": sizes.samples},
        "edit_distance": {"batch": sizes.scored_pairs, "tokens": min(sizes.frames, 35)},
    }
    return Call(op, dict(by_op[op]))


def _lfmmi_call(op: str, sizes: Sizes) -> Call:
    lang, sentences = _chain_lang(sizes)
    outputs = {"batch": sizes.batch, "frames": sizes.chain_frames, "pdfs": lang.pdfs}
    if op == "lfmmi_denominator":
        return Call(op, outputs | {"graph": lang.denominator, "leak": 0.1})
    return Call(
        op, outputs | {"graphs": [lang.numerators.graph(" ".join(words)) for words in sentences[: sizes.batch]]}
    )


@functools.cache
def _chain_lang(sizes: Sizes) -> tuple[ChainLang, list[list[str]]]:
    """Estimate graphs as the lang stage does. Unlike a random graph, a real one has a few states with many arcs."""
    words_per_sentence = min(_WORDS_PER_SENTENCE, max(1, sizes.chain_frames // 12))  # so that the frames hold them
    generator = np.random.default_rng(0)
    pronouncer, sentences = mandarin_like_text(
        generator, sizes.sentences, sizes.sentences, sizes.syllables, words_per_sentence
    )
    return ChainLang.fit(pronouncer, sentences, LangSettings()), sentences


def mandarin_like_text(
    generator: np.random.Generator, words: int, sentences: int, syllables: int = 1300,
    words_per_sentence: int = _WORDS_PER_SENTENCE,
) -> tuple[Pronouncer, list[list[str]]]:  # fmt: skip
    """Make up a lexicon and sentences. A word has 1 to 4 syllables, and a syllable has an initial and a final."""
    spellings = [[f"i{number % 27}", f"f{number // 27}"] for number in generator.permutation(27 * 190)[:syllables]]
    drawn = iter(_zipf(generator, syllables, 8 * words).tolist())
    lengths = generator.choice([1, 2, 3, 4], words, p=[0.05, 0.5, 0.27, 0.18])
    variants = np.where(generator.random(words) < 0.05, 2, 1)
    lexicon = {
        f"w{index}": [[phone for _ in range(length) for phone in spellings[next(drawn)]] for _ in range(count)]
        for index, (length, count) in enumerate(zip(lengths, variants, strict=True))
    }
    rows = _zipf(generator, words, words_per_sentence * sentences).reshape(sentences, -1)
    return Pronouncer.of_lexicon(Lexicon(lexicon)), [[f"w{index}" for index in row] for row in rows]


def _zipf(generator: np.random.Generator, choices: int, count: int) -> NDArray:
    weights = 1 / np.arange(3, choices + 3)
    return generator.choice(choices, count, p=weights / weights.sum())
