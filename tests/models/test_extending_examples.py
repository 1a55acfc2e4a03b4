"""What the examples of docs/extending.md claim, beyond running. tests/test_docs.py runs their commands."""

import importlib
import re
import shlex

import numpy as np
import pytest
import soundfile
import torch
from support import ROOT, TINY, assert_close

from asr.data.batch import Padded

PAGE = (ROOT / "docs/extending.md").read_text()


@pytest.fixture
def examples(tmp_path, monkeypatch):
    for name, content in re.findall(r"`([\w/.]+)`:\n\n```\w+\n(.*?)```", PAGE, re.DOTALL):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    return tmp_path


def test_padding_changes_nothing_in_the_front_end_and_the_encoder(examples):
    features = importlib.import_module("my_features").SpectrogramSettings()
    front_end, encoder = features.build(), importlib.import_module("my_encoder").GruSettings(8).build(201)
    clips = [torch.randn(size) for size in (8000, 3001, 400)]
    audio = Padded.of(clips)
    outputs, frames = encoder(*front_end(audio.values.masked_fill(audio.values == 0, 1), audio.lengths))
    assert frames.tolist() == [6, 3, 1]
    for clip, row, count in zip(clips, outputs, frames, strict=True):
        assert_close(encoder(*front_end(clip[None], torch.tensor([len(clip)])))[0][0], row[:count], 1e-4)


@pytest.mark.slow
def test_the_corpus_is_trained_on_and_scored(examples, asr_command):
    draw = np.random.default_rng(0)
    for part in "train", "dev", "test":
        (examples / "audio" / part).mkdir(parents=True)
        for words in "turn_left", "turn_right", "stop":
            soundfile.write(examples / "audio" / part / f"{part}er-{words}.wav", draw.normal(0, 0.1, 16000), 16000)
    command = re.search(r"```console\n.*?asr (.*)\n", PAGE)[1].replace("/data/commands", "audio")
    status, _, err = asr_command(*shlex.split(command), *TINY, "train.max_steps=2", "exp_dir=run")
    assert status == 0, err
    references = (examples / "run/decode/test/ref.txt").read_text().splitlines()
    assert "test-tester-turn_left TURN LEFT" in references and len(references) == 3
