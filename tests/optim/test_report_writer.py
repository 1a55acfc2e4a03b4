"""What `ReportWriter` writes, as TensorBoard's own reader sees it."""

import io
import re

import own_loops
import pytest
import torch
from own_loops import curves_in, plain_loop
from processes import on_ranks
from simulated_gpu import call_on_simulated_gpu, recording
from support import take_steps, weights
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

from asr.board import dashboard
from asr.errors import UserError
from asr.ops import use_kernels
from asr.optim import Adam, Lamb, ReportWriter, SgdMaxChange

NAMES = "a.weight", "a.bias", "b.weight"


def optimizer_of(rule=SgdMaxChange, device="cpu", **settings):
    params = weights(device)
    return rule(list(zip(NAMES, params, strict=True)), lr=0.1, **settings), params


def texts_in(folder):
    """The bytes of each tag's newest picture, table or layout."""
    events = EventAccumulator(str(folder)).Reload()
    tags = [tag for tag in events.Tags()["tensors"] if tag.startswith(("at_a_glance", "custom_scalars"))]
    return {tag: events.Tensors(tag)[-1].tensor_proto.string_val[-1] for tag in tags}


def rows_of(table):
    return [re.findall("<t[dh]>(.*?)</t[dh]>", row) for row in table.decode().split("<tr>")[1:]]


@pytest.mark.parametrize("first", [0, 1])
def test_every_step_has_the_figures_of_the_weights_and_the_learning_rate_that_it_used(tmp_path, first):
    optimizer, params = optimizer_of(max_change=0.4, momentum=0.0)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    expected = {tag: {} for tag in ("train/lr", "train/loss", "grad/norm", "change/layer/b.weight", "dev/wer")}
    loss = torch.zeros(())
    with ReportWriter(optimizer, tmp_path, flush_steps=4) as writer:
        for step in range(first, first + 11):
            before = params[2].detach().clone()
            take_steps(optimizer, params, [step], scale=30 if step == 6 else 1)
            scheduler.step()
            writer.add(step, loss.add_(1), ids=torch.tensor([step, 100]))
            writer.add_scalars(step, {"dev/wer": 2 * loss})
            gradient = torch.cat([param.grad.flatten() for param in params])
            figures = 0.1 * 0.9 ** (step - first), loss, gradient.norm(), (params[2].detach() - before).norm(), 2 * loss
            for curve, figure in zip(expected.values(), figures, strict=True):
                curve[step] = float(figure)
        assert len(curves_in(tmp_path)["grad/norm"]) == 8
    curves = curves_in(tmp_path)
    for tag, curve in expected.items():
        assert curves[tag] == pytest.approx(curve, rel=1e-4), tag
    texts = texts_in(tmp_path)
    assert {"at_a_glance/relative_change", "at_a_glance/caps"} <= texts.keys()
    assert texts["custom_scalars__config__"] == dashboard.layout().value[0].tensor.string_val[0]
    largest = dict(zip(*rows_of(texts["at_a_glance/largest_changes"])[:2], strict=True))
    assert (largest["Step"], largest["Applied change"], largest["Utterances"]) == ("6", "0.4", "6, 100")


def test_the_tags_are_those_that_the_docs_give_for_the_report(tmp_path):
    optimizer, params = optimizer_of(Lamb)
    with ReportWriter(optimizer, tmp_path, layer_steps=2) as writer:
        for step in 1, 2, 3:
            take_steps(optimizer, params, [step])
            writer.add(step)
    report_section = (
        (own_loops.ROOT / "docs/optimizers.md").read_text().partition("## The report")[2].partition("\n## ")[0]
    )
    documented = {re.sub("<.*>", "a.bias", tag) for tag in re.findall(r"`(\w+/[\w/<>]+)`", report_section)}
    curves = curves_in(tmp_path)
    assert {tag for tag in curves if not tag.endswith("weight")} == documented | {"train/lr"}
    assert (list(curves["change/total"]), list(curves["layer_trust_ratio/a.bias"])) == ([1, 2, 3], [1, 3])
    assert rows_of(texts_in(tmp_path)["at_a_glance/largest_changes"])[0][-2:] == ["Gradient norm", "Largest in"]


def test_a_resumed_loop_shows_what_an_unbroken_one_does(tmp_path):
    def train(folder, steps, state=None):
        optimizer, params = optimizer_of(momentum=0.0)
        take_steps(optimizer, params, range(1, steps[0]))
        stored = io.BytesIO()
        with ReportWriter(optimizer, tmp_path / folder) as writer:
            if state:
                writer.load_state_dict(torch.load(io.BytesIO(state), weights_only=True))
                writer.add_scalars(steps[0] - 1, {"dev/wer": 1.0})
                writer.flush()
            for step in steps:
                take_steps(optimizer, params, [step])
                writer.add(step)
                if step == 4:
                    torch.save(writer.state_dict(), stored)
        return stored.getvalue()

    train("unbroken", range(1, 10))
    train("resumed", range(5, 10), state=train("resumed", range(1, 7)))
    assert curves_in(tmp_path / "resumed") == curves_in(tmp_path / "unbroken") | {"dev/wer": {4: 1.0}}
    assert texts_in(tmp_path / "resumed") == texts_in(tmp_path / "unbroken")


def test_a_group_that_is_added_later_gets_its_curves_and_an_error_loses_no_step(tmp_path):
    optimizer, params = optimizer_of(Adam)
    with pytest.raises(ZeroDivisionError), ReportWriter(optimizer, tmp_path) as writer:
        for step in 1, 2, 3:
            if step == 3:
                params.append(torch.ones(2, requires_grad=True))
                optimizer.add_param_group({"params": [("late", params[-1])]})
            take_steps(optimizer, params, [step])
            writer.add(step)
        raise ZeroDivisionError
    curves = curves_in(tmp_path)
    assert (list(curves["change/layer/a.bias"]), list(curves["change/layer/late"])) == ([1, 2, 3], [3])


def test_wrong_use_is_explained(tmp_path):
    optimizer, params = optimizer_of()
    with pytest.raises(UserError, match=r"AdamW .* does not report.*Wrapped\(model.named_parameters\(\), AdamW"):
        ReportWriter(torch.optim.AdamW(params), tmp_path)
    with pytest.raises(UserError, match="first argument, and got a Linear"):
        ReportWriter(torch.nn.Linear(1, 1), tmp_path)
    (tmp_path / "file").touch()
    with pytest.raises(UserError, match="cannot make the folder"):
        ReportWriter(optimizer, tmp_path / "file")
    with pytest.raises(UserError, match="flush_steps=0"):
        ReportWriter(optimizer, tmp_path, flush_steps=0)
    with ReportWriter(optimizer, tmp_path) as writer:
        with pytest.raises(UserError, match="has not taken a step yet"):
            writer.add(1)
        take_steps(optimizer, params, [1])
        with pytest.raises(UserError, match=r"loss must be one number, but has the shape \(3,\)"):
            writer.add(1, torch.ones(3))
        writer.add(1)
        writer.add(1)
        take_steps(optimizer, params, [2])
        with pytest.raises(UserError, match="got step 1 after step 1"):
            writer.add(1)
    with pytest.raises(UserError, match="is closed"):
        writer.add(2)
    assert list(curves_in(tmp_path)["change/total"]) == [1]


@pytest.mark.slow
def test_one_rank_writes_the_steps_of_the_whole_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    on_ranks(2, own_loops.write_from_two_ranks, tmp_path)
    for layout, name, rank in ("ddp", "NaturalGradientSgd", 0), ("fsdp", "Lamb", 1):
        assert len(list((tmp_path / layout).iterdir())) == 1
        curves = curves_in(tmp_path / layout)
        assert set(curves["train/loss"].values()) == {rank}
        own_loops.run_example("A plain loop", name)
        assert curves["change/total"] == pytest.approx(plain_loop(name)[1], rel=1e-3)
        assert curves["grad/norm"] == pytest.approx(curves_in("runs/plain")["grad/norm"], rel=1e-4)


def waits_of_each_step(folder):
    optimizer, params = optimizer_of(device="cuda")
    waits = []
    with use_kernels("torch"), ReportWriter(optimizer, folder, flush_steps=3) as writer:
        for step in range(1, 7):
            take_steps(optimizer, params, [step])
            loss = params[0].sum()
            ids = torch.arange(2, device="cuda")
            with recording() as records:
                writer.add(step, loss, ids)
                writer.add_scalars(step, {"train/other": loss})
            waits.append(bool(records.waits))
    return waits


@pytest.mark.slow
def test_only_a_flush_waits_for_a_gpu(tmp_path):
    assert call_on_simulated_gpu(waits_of_each_step, tmp_path) == [False, False, True] * 2
    curves = curves_in(tmp_path)
    assert curves["train/loss"] == curves["train/other"] and len(curves["change/total"]) == 6
