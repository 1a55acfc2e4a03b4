import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
import yaml
from hydra.core.override_parser.overrides_parser import OverridesParser
from hypothesis import given
from hypothesis import strategies as st
from support import TINY, clean_environment, tone_chain_recipe, tone_recipe, write_tone_corpus

from asr.compose import compose
from asr.stages import decode
from asr.sweep.grid import alternatives, plan


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sweep")
    write_tone_corpus(folder / "corpus")
    return folder


def by_seed(root):
    return {yaml.safe_load(path.read_text())["seed"]: path.parent for path in root.glob("*/config.yaml")}


def stamps(run):
    return {path: path.stat().st_mtime_ns for path in run.rglob("*")}


def same_weights(*runs):
    one, other = (torch.load(run / "checkpoints/final.pt")["model"] for run in runs)
    return all(torch.equal(one[name], other[name]) for name in one)


@pytest.mark.parametrize(
    ("override", "values"),
    [
        ("seed=range(1,4)", ["1", "2", "3"]),
        ("optim=choice(adam,lamb)", ["adam", "lamb"]),
        ("optim=glob(lamb*)", ["lamb", "lamb_unclipped"]),
        ("optim.betas=[0.9,0.98],[0.9,0.999]", ["[0.9,0.98]", "[0.9,0.999]"]),
        ("lm.arpa=/é (1)/it's=a,/b's", ["/é (1)/it's=a", "/b's"]),
        ("lm.arpa='a,b',c", ["'a,b'", "c"]),
        ("exp_dir=a,b", ["a,b"]),
    ],
)
def test_the_values_of_an_override(override, values):
    assert [word.partition("=")[2] for word in alternatives(override)] == values


_ELEMENTS = st.recursive(
    st.integers(-9, 99).map(str) | st.sampled_from(["ab", "1e-3", "null", "'a,b'", '"x]"', r"'it\'s,'", r"a\,b"]),
    lambda inner: st.lists(inner, max_size=3).map(lambda items: f"[{','.join(items)}]"),
)


@given(st.lists(_ELEMENTS, min_size=2, max_size=4))
def test_commas_split_where_hydra_splits(elements):
    override, parse = "key=" + ",".join(elements), OverridesParser.create().parse_override
    ours = [parse(word).get_value_element_as_str() for word in alternatives(override)]
    assert ours == list(parse(override).sweep_string_iterator())


def test_a_path_that_exists_is_one_value(tmp_path):
    (tmp_path / "optim=lamb,seed=2").mkdir()
    assert len(alternatives(f"train.init_from={tmp_path}/optim=lamb,seed=2")) == 1


def test_each_run_has_a_readable_folder_and_its_own_learning_rate():
    runs = plan("demo", ["optim=adam,lamb", "optim.lr_scale=0.5,2,2.0"])
    assert [(run.exp_dir, run.values["optim"]["lr"]) for run in runs] == [
        ("exp/demo/optim=adam,optim.lr_scale=0.5", 0.003),
        ("exp/demo/optim=adam,optim.lr_scale=2", 0.012),
        ("exp/demo/optim=lamb,optim.lr_scale=0.5", 0.005),
        ("exp/demo/optim=lamb,optim.lr_scale=2", 0.02),
    ]
    runs = plan("demo", ["decode=greedy,beam", "exp_dir=my,runs"])
    assert [run.exp_dir for run in runs] == ["my,runs/decode=greedy", "my,runs/decode=beam"]


def test_a_single_run_finds_the_folder_that_a_sweep_has_shortened(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    words = [*TINY, "augment.frequency_mask_share=0.125", "augment.time_mask_share=0.125"]
    folders = [run.exp_dir for run in plan("demo", [*words, "seed=1,2"])]
    Path(folders[1]).mkdir(parents=True)
    assert compose("demo", [*words, "seed=2"]).exp_dir == folders[1] and ",id=" in folders[1]
    assert [run.exp_dir for run in plan("demo", [*words, "seed=1,2"])] == folders


def test_a_long_name_keeps_the_swept_values_and_is_found_again(tmp_path):
    words = [*TINY, "augment.frequency_mask_share=0.125", "augment.time_mask_share=0.125", f"exp_dir={tmp_path}"]
    first, _ = (Path(run.exp_dir) for run in plan("demo", [*words, "optim=adam", "seed=1,2"]))
    assert re.fullmatch(r"seed=1,id=\w{8}", first.name)
    first.mkdir()
    again, other = (Path(run.exp_dir) for run in plan("demo", [*words, "optim=adam,lamb", "seed=1"]))
    assert again == first and other.name.startswith("optim=lamb,id=")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["-m", "optim=adam,lam"], "Did you mean 'lamb'"),
        (["-m", "seed=1,-2"], "In the run seed=-2; none was started"),
        (["-m", "seed=1,"], "an empty value"),
        (["-m", "seed=range(3,1)"], "has no value"),
        (["-m", "optim.lr=interval(0,1)"], "is continuous"),
        (["-m", "seed=1,2", "--stage", "trian"], "no stage"),
        (["-m", "seed=1,2", "hydra/launcher=absent"], "no such launcher"),
        (["-m", "seed=1,2", "hydra.launcher.n_jobs=2"], "n_jobs"),
        (["-m", "seed=1,2", "hydra/sweeper=absent"], "no such sweeper"),
        (["-m", "seed=1,2", "hydra.sweep.subdir=a"], "is not used"),
        (["-m", "seed=1,2", "hydra.run.dir=a"], "set hydra.sweep.dir"),
        (["hydra/launcher=basic"], "add -m"),
        (["seed=1,2"], "add -m"),
        (["optim=adam,lamb"], "add -m"),
    ],
)
def test_wrong_input_stops_the_sweep_before_any_work(asr_command, tmp_path, monkeypatch, words, message):
    monkeypatch.chdir(tmp_path)
    status, _, err = asr_command("run", *words)
    assert status == 2 and message in err and not list(tmp_path.iterdir())


def test_show_prints_every_run(asr_command):
    slurm = ["hydra/launcher=submitit_slurm", "hydra.launcher.gpus_per_node=1", "hydra.launcher.partition=gpu"]
    status, out, _ = asr_command("run", "-m", "seed=3,4", "--show", *slurm)
    assert status == 0 and [values["seed"] for values in yaml.safe_load_all(out)] == [3, 4]


@pytest.mark.slow
def test_a_killed_sweep_repeats_no_finished_run(asr_command, folder):
    root, length = folder / "killed", ["train.epochs=6", "train.checkpoint_steps=2"]
    words = tone_recipe(folder, *length, "-m", "seed=1,2,3", exp=root.name)
    process = subprocess.Popen([sys.executable, "-m", "asr", *words], env=clean_environment())
    while not list(root.glob("*seed=2*/checkpoints/step-*.pt")):
        assert process.poll() is None
        time.sleep(0.005)
    process.kill()
    process.wait()
    before = stamps(by_seed(root)[1])
    status, out, err = asr_command(*words)
    assert status == 0 and stamps(by_seed(root)[1]) == before
    assert [line.split()[1] for line in out.splitlines()[2:]] == ["skipped", "done", "done"]
    assert "resuming after step" in err and "wrote" not in err
    assert asr_command(*tone_recipe(folder, *length, "seed=2", exp="alone"))[0] == 0
    assert same_weights(by_seed(root)[2], folder / "alone")


@pytest.mark.slow
def test_a_sweep_goes_on_past_a_failure_but_not_past_an_interrupt(asr_command, folder, monkeypatch):
    words, real = tone_recipe(folder, "-m", "seed=1,2", exp="failing"), decode.run

    def fail_first(error):
        def run(context):
            if context.settings.seed == 1:
                raise error
            real(context)

        monkeypatch.setattr(decode, "run", run)

    fail_first(KeyboardInterrupt())
    assert asr_command(*words)[0] == 1 and not (by_seed(folder / "failing")[2] / "checkpoints").exists()
    assert "2 unfinished" in asr_command("compare", folder / "failing")[1]
    fail_first(RuntimeError("out of luck"))
    status, out, err = asr_command(*words)
    assert status == 1 and [line.split()[1] for line in out.splitlines()[2:]] == ["failed", "done"]
    assert "RuntimeError: out of luck" in err and "1 of 2 runs did not finish" in err


@pytest.mark.slow
def test_a_finished_run_is_not_skipped_once_its_decoding_or_its_data_change(asr_command, folder, tmp_path):
    shutil.copytree(folder / "corpus", tmp_path / "corpus")
    words = tone_recipe(tmp_path, "-m")
    assert [asr_command(*words)[1].split()[-3] for _ in range(2)] == ["done", "skipped"]
    assert "done" in asr_command(*words, "decode.blank_penalty=1")[1].split()
    text = tmp_path / "corpus/etc/an4_test.transcription"
    text.write_text(text.read_text().replace("<s>", "<s> GO", 1))
    assert "done" in asr_command(*words, "decode.blank_penalty=1")[1].split()


@pytest.mark.slow
def test_a_diverged_run_is_shown_as_such_and_not_trained_again(asr_command, folder):
    overrides = "optim=sgd", "optim.lr=1e38", "schedule=constant", "train.max_steps=1"
    words = tone_chain_recipe(folder, "-m", *overrides, exp="diverged")
    status, out, err = asr_command(*words)
    assert status == 1 and out.split()[-1] == "diverged" and "moved the weights by" in err
    status, out, err = asr_command(*words)
    assert status == 1 and out.split()[-1] == "diverged" and "== stage" not in err
    assert "1 diverged" in asr_command("compare", folder / "diverged")[1]


@pytest.mark.slow
def test_what_is_wrong_with_every_run_is_wrong_input(asr_command, tmp_path):
    status, out, err = asr_command(*tone_recipe(tmp_path, "-m", "seed=1,2"))
    assert status == 2 and not out and "corpus" in err.splitlines()[-1]


@pytest.mark.slow
def test_runs_go_side_by_side_through_joblib(folder):
    pytest.importorskip("hydra_plugins.hydra_joblib_launcher")
    launcher = ["hydra/launcher=joblib", "hydra.launcher.n_jobs=2"]
    words = tone_recipe(folder, "-m", "seed=1,2", *launcher, exp="side by side, é")
    done = subprocess.run(
        [sys.executable, "-m", "asr", *words], env=clean_environment(), capture_output=True, text=True
    )
    assert done.returncode == 0 and len(done.stdout.splitlines()) == 4, done.stderr
    runs = by_seed(folder / "side by side, é")
    assert len(list(runs[1].parent.iterdir())) == 2 and not same_weights(*runs.values())
    assert all("test: WER" in (run / "sweep.log").read_text() for run in runs.values())
