import os
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

ROOT = Path(__file__).resolve().parents[1]
TONES = {"ONE": 400, "TWO": 900, "GO": 2000}
TINY = ["model.width=16", "model.bottleneck=8", "model.channels=2", "model.dilations=[1]", "model.joint_width=16"]
TINY_CONFORMER = ["encoder.width=12", "encoder.layers=2", "encoder.feed_forward=15", "encoder.channels=2"]


def shared(name):
    path = ROOT.parent / "shared" / name
    if not path.exists():
        pytest.skip(f"../shared/{name} is absent")
    return path


def clean_environment(**more):
    """For a process that should see what a user's does."""
    return {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"} | more


def scalars(run_folder, speed=False):
    """tag -> [(step, value)], as TensorBoard's own reader sees them. The speed differs between any two runs."""
    events = EventAccumulator(str(run_folder / "tensorboard"), {"scalars": 0}).Reload()
    tags = [tag for tag in events.Tags()["scalars"] if speed or not tag.startswith("speed/")]
    return {tag: [(event.step, event.value) for event in events.Scalars(tag)] for tag in tags}


def write_tone_corpus(root, short_test_clips=()):
    """A corpus in AN4's layout whose words are tones: 6 training speakers and a test speaker, 4 utterances each."""
    draw = np.random.default_rng(0)
    (root / "etc").mkdir(parents=True)
    (root / "etc/an4.dic").write_text("ONE W AH N\nTWO T UW\nGO G OW\n")
    for part, speakers in ("train", "abcdef"), ("test", "z"):
        clips = {}
        for speaker in speakers:
            for index in range(4):
                words = draw.choice(list(TONES), draw.integers(1, 4)).tolist()
                tones = [np.pad(np.sin(2 * np.pi * TONES[word] * np.arange(3200) / 16000), 800) for word in words]
                clips[f"an{index}-{speaker}-b"] = words, np.concatenate(tones)
        if part == "test":
            clips |= {f"short{size}-z-b": (["GO", "ONE"], np.ones(size)) for size in short_test_clips}
        for name, (_, audio) in clips.items():
            (root / "wav" / part).mkdir(parents=True, exist_ok=True)
            soundfile.write(root / "wav" / part / f"{name}.wav", 0.3 * audio + draw.normal(0, 0.01, len(audio)), 16000)
        lines = [f"<s> {' '.join(words)} </s> ({name})\n" for name, (words, _) in clips.items()]
        (root / f"etc/an4_{part}.transcription").write_text("".join(lines))
    return root


def tone_recipe(folder, *overrides, exp="run"):
    """The arguments of `asr` for a few steps on the corpus in folder/corpus."""
    places = [f"corpus.root={folder / 'corpus'}", f"cache_dir={folder / 'cache'}", f"exp_dir={folder / exp}"]
    return ["run", "an4/rnnt", *places, *TINY, "train.epochs=2", "train.global_batch=4", *overrides]


def tone_chain_recipe(folder, *overrides, exp="run"):
    """The same for a chain model."""
    _, _, *common = tone_recipe(folder, exp=exp)
    common = [word for word in common if "joint" not in word]
    return ["run", "an4/tdnn", *common, "model.head_bottleneck=8", *overrides]


def tone_ctc_recipe(folder, *overrides, exp="run"):
    """The same for a CTC model."""
    _, _, *common = tone_recipe(folder, exp=exp)
    common = [word.replace("model.", "encoder.") if word in TINY else word for word in common if "joint" not in word]
    return ["run", "an4/ctc", *common, "units=word", *overrides]


def tone_conformer_recipe(folder, *overrides, exp="run", recipe="an4/rnnt"):
    """The same for a Conformer, under the head of the recipe's family."""
    _, _, *common = tone_recipe(folder, exp=exp)
    common = [word for word in common if word not in TINY]
    return ["run", recipe, *common, "encoder=conformer", *TINY_CONFORMER, *overrides]


def weights(device="cpu", shapes=((4, 5), (4,), (3, 1)), dtype=torch.float32):
    generator = torch.Generator().manual_seed(1)
    return [torch.randn(shape, generator=generator).to(device, dtype).requires_grad_() for shape in shapes]


def take_steps(optimizer, params, steps, scale=1.0):
    """Steps on gradients that depend only on the step's number."""
    for step in steps:
        generator = torch.Generator().manual_seed(100 + step)
        for param in params:
            param.grad = (scale * torch.randn(param.shape, generator=generator)).to(param)
        optimizer.step()


def assert_close(found, expected, tolerance=1e-5):
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=tolerance, check_device=False, check_dtype=False)
