import json
import math
import signal

import pytest
import torch
from support import scalars, tone_recipe, write_tone_corpus
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

from asr.board import dashboard
from asr.optim import Adam, Pipeline
from asr.training import checkpoints
from asr.training.average import MovingAverage
from asr.training.trainer import Trainer

EVERY_STEP = (
    "train/loss",
    "train/lr",
    "train/samples",
    "grad/norm",
    "grad/clip_factor",
    "change/proposed",
    "change/total",
)


@pytest.fixture
def run(asr_command, tmp_path):
    write_tone_corpus(tmp_path / "corpus")
    return lambda *overrides, exp="run": asr_command(*tone_recipe(tmp_path, *overrides, exp=exp))


def values(curves, tag):
    return [value for _, value in curves[tag]]


def stop_after(monkeypatch, last_step):
    step = Trainer.step

    def step_or_stop(trainer, *arguments):
        if trainer.position.step == last_step:
            raise KeyboardInterrupt
        step(trainer, *arguments)

    monkeypatch.setattr(Trainer, "step", step_or_stop)


@pytest.mark.parametrize(
    "overrides",
    [
        "optim=adam optim.lr=0.01 model.monotonic=false model.predictor_masking=0",
        "optim=lamb optim.lr=0.02 features.train_from=audio",
        "optim=max_change optim.lr=0.2 loss.ramp=0.4",
    ],
)
@pytest.mark.slow
def test_each_optimizer_learns_and_logs_every_step(run, tmp_path, overrides):
    assert (
        run(*overrides.split(), "train.epochs=60", "train.validate_epochs=25", "log.flush_steps=7", "model.dropout=0")[
            0
        ]
        == 0
    )
    curves = scalars(tmp_path / "run")
    layers = [tag for tag in curves if tag.startswith("change/layer/")]
    for tag in *EVERY_STEP, *layers, "change/constraint":
        assert [step for step, _ in curves[tag]] == list(range(1, 301))
    assert [step for step, _ in curves["dev/wer"]] == [step for step, _ in curves["dev/cer"]] == [125, 250, 300]
    assert values(curves, "train/samples") == list(range(4, 1201, 4))
    by_layer = torch.tensor([values(curves, tag) for tag in layers])
    assert by_layer.norm(dim=0).tolist() == pytest.approx(values(curves, "change/total"), rel=1e-4)
    assert any(tag.startswith("layer_trust_ratio/") for tag in curves) == ("lamb" in overrides)
    assert json.loads((tmp_path / "run/results.json").read_text())["test"]["wer"] <= 50  # of 8 words; untrained, 100


def test_the_logged_change_is_the_difference_between_checkpoints(run, tmp_path):
    caps = "optim.max_change_per_layer=0.75", "optim.max_change=1.5"
    run("optim=max_change", *caps, "optim.lr=50", "train.checkpoint_steps=1", "train.max_steps=2")
    before, after = (checkpoints.load(path)["model"] for path in sorted((tmp_path / "run/checkpoints").glob("step*")))
    curves = scalars(tmp_path / "run")
    moved = (after["to_joint.weight"] - before["to_joint.weight"]).norm().item()
    assert values(curves, "change/layer/to_joint.weight")[1] == pytest.approx(moved, rel=1e-4)
    assert max(values(curves, "change/total")) == 1.5 < max(values(curves, "change/proposed"))


@pytest.mark.parametrize(
    "overrides",
    [
        ["optim=adam"],
        pytest.param(
            ["optim=max_change", "features.train_from=audio", "model.joint_dropout=0.1"], marks=pytest.mark.slow
        ),
    ],
)
def test_a_resumed_run_equals_an_unbroken_one(run, tmp_path, monkeypatch, overrides):
    overrides = [
        *overrides,
        "train.epochs=3",
        "train.checkpoint_steps=4",
        "log.flush_steps=1",
        "train.validate_epochs=1",
    ]
    run(*overrides, exp="unbroken")
    for last_step in 2, 6, 13:
        with monkeypatch.context() as patch:
            stop_after(patch, last_step)
            assert run(*overrides, "train.workers=1")[0] == 1
    status, _, err = run(*overrides)
    assert status == 0 and "resuming after step 12" in err and "Of 15 steps" in err
    resumed, unbroken = (checkpoints.load(tmp_path / exp / "checkpoints/final.pt") for exp in ("run", "unbroken"))
    torch.testing.assert_close(resumed, unbroken, atol=0, rtol=0)
    assert scalars(tmp_path / "run") == scalars(tmp_path / "unbroken")


def test_sigterm_finishes_the_step_and_saves(run, tmp_path, monkeypatch):
    step = Trainer.step

    def step_with_signal(trainer, *arguments):
        if trainer.position.step == 2:
            signal.raise_signal(signal.SIGTERM)
        step(trainer, *arguments)

    monkeypatch.setattr(Trainer, "step", step_with_signal)
    status, _, err = run()
    assert status == 1 and "with a checkpoint after step 3" in err
    assert checkpoints.load(tmp_path / "run/checkpoints/step-000000003.pt")["position"]["step"] == 3


@pytest.mark.slow
def test_a_damaged_checkpoint_gives_way_to_the_one_before(run, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        stop_after(patch, 7)
        run("train.checkpoint_steps=2")
    older, newest = sorted((tmp_path / "run/checkpoints").iterdir())
    content = bytearray(newest.read_bytes())
    content[len(content) // 2 : len(content) // 2 + 200] = b"\1" * 200
    newest.write_bytes(content)
    status, _, err = run()
    assert (
        status == 0
        and f"{newest} is damaged" in err
        and "resuming after step 4" in err
        and older.name == "step-000000004.pt"
    )


def test_a_run_says_which_bounds_hold_and_how_often_they_acted(run, tmp_path):
    _, _, err = run(
        "optim=lamb",
        "optim.max_change=1e-4",
        "optim.ratio_max=0.5",
        "optim.max_change_per_layer=1e-3",
        "train.epochs=6",
    )
    assert "  max_grad_value = inf (off)\n  max_grad_norm = 1\n" in err and "  ratio_max = 0.5\n" in err
    assert (
        "max_change acted on 30 (100.0%)" in err
        and "warning: max_change has acted on 100% of the steps since warm-up" in err
    )
    curves, acted = scalars(tmp_path / "run"), json.loads((tmp_path / "run/run.json").read_text())["bounds"]["acted"]
    assert acted["max_grad_norm"]["steps"] == sum(factor < 1 for factor in values(curves, "grad/clip_factor"))
    for bound, tag, acts in (
        ("max_change_per_layer", "layer_cap_factor", lambda x: x < 1),
        ("ratio_max", "layer_trust_ratio", lambda x: x == 0.5),
    ):
        counts = {key.partition("/")[2]: sum(map(acts, values(curves, key))) for key in curves if key.startswith(tag)}
        assert acted[bound]["layers"] == {layer: count for layer, count in counts.items() if count} != {}


@pytest.mark.slow
def test_caps_that_seldom_act_bring_no_warning(run):
    status, _, err = run("optim=max_change", "train.epochs=6")
    assert status == 0 and "no longer matters" not in err


@pytest.mark.slow
def test_the_caps_that_a_run_suggests_can_be_pasted_and_then_act(run, tmp_path):
    _, _, err = run("optim=max_change", "optim.max_change=1e9", "optim.max_change_per_layer=1e9")
    overrides = err.partition("in a new run, add: ")[2].splitlines()[0].split()
    suggested = json.loads((tmp_path / "run/run.json").read_text())["bounds"]["suggested"]
    assert overrides == [f"{key}={value:g}" for key, value in suggested.items()] and len(overrides) == 2
    assert "max_change never acted" in err and "max_change_per_layer never acted" in err
    status, _, err = run("optim=max_change", *overrides, f"exp_dir={tmp_path / 'capped'}")
    assert status == 0 and "max_change_per_layer acted on" in err and "max_change_per_layer never acted" not in err


@pytest.mark.slow
def test_the_loss_normalisation_is_a_setting(run, tmp_path):
    for per in "sum", "utterance", "frame":
        run(f"optim.loss_per={per}", "train.max_steps=1", "--stop-stage", "train", exp=per)
    for tag in "train/loss", "grad/norm":
        whole, by_utterance, by_frame = (
            values(scalars(tmp_path / per), tag)[0] for per in ("sum", "utterance", "frame")
        )
        assert whole == pytest.approx(4 * by_utterance, rel=1e-5)
        assert whole / by_frame == pytest.approx(round(whole / by_frame), abs=1e-2) and whole / by_frame > 20


def test_layer_entries_can_be_thinned(run, tmp_path):
    run("log.layer_steps=4", "--stop-stage", "train")
    curves = scalars(tmp_path / "run")
    assert [step for step, _ in curves["change/layer/to_joint.bias"]] == [1, 5, 9] and len(curves["change/total"]) == 10


@pytest.mark.slow
def test_bf16_trains(run, tmp_path):
    assert "in bf16" in run("train.precision=bf16", exp="bf16")[2]
    run("train.precision=float32")
    narrow, wide = (values(scalars(tmp_path / exp), "train/loss") for exp in ("bf16", "run"))
    assert narrow != wide and narrow == pytest.approx(wide, rel=0.1)


def test_a_deterministic_run_uses_torchs_switch_only_while_it_trains(run, tmp_path, monkeypatch):
    run("train.max_steps=2", "--stop-stage", "train", exp="plain")
    switch_in_each_step = []
    step = Pipeline.step

    def spy(optimizer):
        switch_in_each_step.append(torch.are_deterministic_algorithms_enabled())
        return step(optimizer)

    monkeypatch.setattr(Adam, "step", spy)
    assert run("train.max_steps=2", "train.deterministic=true", "--stop-stage", "train")[0] == 0
    assert switch_in_each_step == [True, True] and not torch.are_deterministic_algorithms_enabled()
    found, expected = (values(scalars(tmp_path / exp), "train/loss") for exp in ("run", "plain"))
    assert found == pytest.approx(expected, rel=1e-4)


def test_each_step_has_its_own_entry_however_seldom_the_log_is_fetched(run, tmp_path):
    assert run("log.flush_steps=4", "optim=lamb", "--stop-stage", "train")[0] == 0
    curves = scalars(tmp_path / "run")
    layers = [tag for tag in curves if tag.startswith("change/layer/")]
    for tag in *EVERY_STEP, *layers, "layer_trust_ratio/to_joint.weight":
        assert [step for step, _ in curves[tag]] == list(range(1, 11))
    by_layer = torch.tensor([values(curves, tag) for tag in layers])
    assert by_layer.norm(dim=0).tolist() == pytest.approx(values(curves, "change/total"), rel=1e-4)


def test_transcripts_too_long_for_their_frames_are_counted_and_stay_finite(run, tmp_path):
    transcripts = tmp_path / "corpus/etc/an4_train.transcription"
    transcripts.write_text(transcripts.read_text().replace("<s>", "GO " * 50, 1))
    _, _, err = run("train.validate_epochs=1")
    early, _, late = err.partition("epoch 1,")
    assert "too few frames" in early and "They are an0-a-b" in early and "2 of 40 samples were left out" in late
    assert (tmp_path / "run/unalignable.txt").read_text() == "an0-a-b 2\n"
    assert sum(values(scalars(tmp_path / "run"), "train/unalignable")) == 2
    assert all(map(math.isfinite, values(scalars(tmp_path / "run"), "train/loss")))


def test_tensorboard_gets_a_layout_settings_and_transcripts(run, tmp_path):
    run()
    events = EventAccumulator(str(tmp_path / "run/tensorboard"))
    events.Reload()
    assert {"custom_scalars", "hparams", "text", "scalars"} <= set(events.ActivePlugins())
    assert b"ref: " in events.Tensors("dev/transcripts/text_summary")[0].tensor_proto.string_val[0]
    shown = dashboard.transcripts("t", [("id", ["</pre><script>"], ["*x*"])]).value[0].tensor.string_val[0]
    assert shown == b"<pre>id\nref: &lt;/pre&gt;&lt;script&gt;\nhyp: *x*</pre>"


def test_the_moving_average_settles_to_torchs():
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
    average = MovingAverage(model, 0.9)
    peer = torch.optim.swa_utils.AveragedModel(
        model, multi_avg_fn=torch.optim.swa_utils.get_ema_multi_avg_fn(0.9), use_buffers=True
    )
    for step in range(1, 300):
        for tensor in model[0].weight, model[1].running_mean:
            tensor.data = torch.randn_like(tensor)  # in new memory, as cuDNN's recurrent layers do it
        average.update(step)
        peer.update_parameters(model)
    torch.testing.assert_close(average.model.state_dict(), peer.module.state_dict())
