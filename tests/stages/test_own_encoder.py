"""The example encoder of docs/extending.md, taken from that page, trains under both families."""

import json
import re

import jobs
import pytest
import torch
from own_data import write_folder
from processes import Child
from support import ROOT, scalars

from asr import Recognizer

FILES = "my_encoder.py", "my_conf/encoder/gru.yaml"
RECIPES = "custom/rnnt", "custom/tdnn"


@pytest.fixture
def command(tmp_path, monkeypatch):
    page = (ROOT / "docs/extending.md").read_text()
    for name in FILES:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(re.search(rf"`{name}`:\n\n```\w+\n(.*?)```", page, re.DOTALL)[1])
    monkeypatch.syspath_prepend(tmp_path)
    write_folder(tmp_path / "data")

    def words(recipe, *more, exp="run"):
        places = [f"corpus.train={tmp_path / 'data'}", f"cache_dir={tmp_path / 'cache'}", f"exp_dir={tmp_path / exp}"]
        return ["run", recipe, "--config-dir", str(tmp_path / "my_conf"), "encoder=gru", *places, *more]

    return words


def losses(run):
    return [value for _, value in scalars(run)["train/loss"]]


@pytest.mark.parametrize("recipe", ["custom/rnnt", pytest.param("custom/tdnn", marks=pytest.mark.slow)])
def test_it_learns_transcribes_and_can_be_fine_tuned(command, asr_command, tmp_path, recipe):
    short = "encoder.width=24", "train.max_steps=120", "train.validate_epochs=100", "augment=none", "optim.lr=0.01"
    status, _, err = asr_command(*command(recipe, *short, "train.batch_seconds=6"))
    assert status == 0, err
    run = tmp_path / "run"
    assert sum(losses(run)[-5:]) < 0.7 * sum(losses(run)[:5])
    assert json.loads((run / "results.json").read_text())["test"]["wer"] <= 25  # guessing among three words gives 67
    trained = torch.load(run / "checkpoints/final.pt")["average"]
    assert trained["encoder.layers.1.weight_hh_l0"].shape == (3 * 24, 24)
    name, *words = (run / "decode/test/hyp.txt").read_text().splitlines()[0].split()
    assert Recognizer(run).transcribe(next(tmp_path.glob(f"data/*/{name}.wav"))).text.split() == words

    tuning = command(recipe, f"train.init_from={run}", "train.freeze=encoder", "train.max_steps=1", exp="tuned")
    status, _, err = asr_command(*[word for word in tuning if word != "encoder=gru"], "--stop-stage=train")
    assert status == 0, err
    tuned = torch.load(tmp_path / "tuned/checkpoints/final.pt")["model"]
    assert torch.equal(tuned["encoder.layers.1.weight_hh_l0"], trained["encoder.layers.1.weight_hh_l0"])


@pytest.mark.slow
@pytest.mark.parametrize("recipe", RECIPES)
def test_with_fsdp_it_takes_the_steps_of_one_process(command, asr_command, tmp_path, recipe):
    same = "train.max_steps=5", "train.rank_invariant=true", "train.precision=float32"
    assert asr_command(*command(recipe, *same, "device=cpu", exp="single"))[0] == 0
    child = Child(jobs.command, command(recipe, *same, "parallel=fsdp", "parallel.processes=2"))
    assert child.wait() == 0, child.err
    info = json.loads((tmp_path / "run/run.json").read_text())
    assert info["ranks"] == 2 and info["sharded_share"] > 0.9 and (tmp_path / "run/results.json").exists()
    assert len(losses(tmp_path / "run")) == 5
    assert losses(tmp_path / "run") == pytest.approx(losses(tmp_path / "single"), rel=1e-3)
