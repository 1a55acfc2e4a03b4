"""Runs the examples of docs/own-loop.md with every optimizer, and compares them with a loop in plain torch."""

import functools
import subprocess
import sys
from importlib import metadata

import pytest
import torch
from own_loops import OPTIMIZERS, code_under, curves_in, page_names, plain_loop, run_example, weights_of
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from support import ROOT, assert_close, clean_environment

from asr import optim

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("own loop")]  # so that one process imports the frameworks
every_optimizer = pytest.mark.parametrize("name", OPTIMIZERS)
QUIETLY = dict(accelerator="cpu", logger=False, enable_progress_bar=False, enable_model_summary=False)


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def assert_like_plain_loop(model, log_dir, expected, tolerance=1e-6):
    weights, changes = expected
    assert_close(weights_of(model), weights, tolerance)
    assert curves_in(log_dir)["change/total"] == pytest.approx(changes, rel=1e-3)


def test_every_optimizer_is_covered():
    exported = {name for name, value in vars(optim).items() if isinstance(value, type)}
    assert {name for name in exported if issubclass(getattr(optim, name), optim.Pipeline)} == {"Pipeline", *OPTIMIZERS}


@pytest.mark.parametrize("name", [None, *OPTIMIZERS])
def test_the_plain_example(name):
    assert_like_plain_loop(run_example("A plain loop", name)["model"], "runs/plain", plain_loop(name))


# Lightning


@pytest.fixture
def lightning(monkeypatch):
    import lightning

    monkeypatch.setattr(lightning, "Trainer", functools.partial(lightning.Trainer, **QUIETLY))
    return lightning


def fit(lightning, names, module=None, checkpoint=None, **settings):
    """Train the page's module with other settings than the page's, and return its model."""
    module = module or names["Regression"]()
    trainer = lightning.Trainer(callbacks=[names["WriteReports"]()], **{"max_epochs": 1} | settings)
    trainer.fit(module, torch.utils.data.DataLoader(names["batches"], batch_size=None), ckpt_path=checkpoint)
    return module.model


def lightning_classes(name):
    names = page_names(name)
    exec(code_under("Lightning").partition("\nmodule = ")[0], names)
    return names


@every_optimizer
def test_lightning_clips_and_accumulates_in_bf16_and_resumes(lightning, name):
    names = run_example("Lightning", name)
    settings = dict(dtype=torch.bfloat16, clip=0.2, accumulate=2)
    assert_like_plain_loop(names["module"].model, "runs/lightning", plain_loop(name, **settings))
    assert max(curves_in("runs/lightning")["grad/norm"].values()) == pytest.approx(0.2, rel=1e-4)

    checkpoint = names["trainer"].checkpoint_callback.best_model_path
    same = dict(precision="bf16-mixed", gradient_clip_val=0.2, accumulate_grad_batches=2)
    model = fit(lightning, names, checkpoint=checkpoint, max_epochs=2, **same)
    assert_like_plain_loop(model, "runs/lightning", plain_loop(name, epochs=2, **settings))


@every_optimizer
def test_lightning_clips_in_float16_and_an_overflow_is_reported(lightning, name):
    def scaler():
        return torch.amp.GradScaler("cpu", init_scale=2.0**23, backoff_factor=2.0**-12)  # the first step overflows

    # On a CPU, precision="16-mixed" would be replaced by bf16.
    plugin = lightning.pytorch.plugins.MixedPrecision("16-mixed", "cpu", scaler())
    model = fit(lightning, lightning_classes(name), plugins=[plugin], gradient_clip_val=0.2)
    assert_like_plain_loop(model, "runs/lightning", plain_loop(name, torch.float16, clip=0.2, scaler=scaler()))
    curves = curves_in("runs/lightning")
    assert list(curves["train/skipped"].values()) == [1] + [0] * 7
    assert max(list(curves["grad/norm"].values())[1:]) == pytest.approx(0.2, rel=1e-4)


@every_optimizer
def test_manual_optimization_in_lightning(lightning, name):
    names = lightning_classes(name)

    class Manual(names["Regression"]):
        automatic_optimization = False

        def training_step(self, batch):
            optimizer = self.optimizers()
            optimizer.zero_grad()
            self.manual_backward(super().training_step(batch))
            optimizer.step()
            with optim.ReportWriter(optimizer, "wrapped") as writer:
                writer.add(self.global_step)

    model = fit(lightning, names, Manual(), max_steps=8)
    assert_like_plain_loop(model, "runs/lightning", plain_loop(name))
    assert curves_in("wrapped") == curves_in("runs/lightning")


def test_backstitch_calls_lightnings_closure_twice(lightning):
    names = lightning_classes(lambda model: optim.NaturalGradientSgd(model, lr=0.1, backstitch=0.3))
    model = names["make_model"]()
    optimizer = names["make_optimizer"](model)
    for batch in names["batches"]:
        optimizer.zero_grad()
        optimizer.step(lambda batch=batch: names["loss_of"](model, batch).backward())
    assert_close(weights_of(fit(lightning, names)), weights_of(model), 1e-6)


# Accelerate


@pytest.fixture
def accelerate(monkeypatch):
    import accelerate

    monkeypatch.setattr(accelerate, "Accelerator", functools.partial(accelerate.Accelerator, cpu=True))
    yield accelerate
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    accelerate.state.GradientState._reset_state()


@every_optimizer
def test_accelerate_accumulates_in_bf16_and_resumes(accelerate, name):
    names = run_example("Accelerate", name)
    settings = dict(dtype=torch.bfloat16, accumulate=2)
    assert_like_plain_loop(names["model"], "runs/accelerate", plain_loop(name, **settings))

    names["accelerator"].save_state("saved")
    before, _, loop = code_under("Accelerate").partition("step = 0\n")
    exec(f"{before}accelerator.load_state('saved')\nstep = 4\n{loop}", names)
    assert_like_plain_loop(names["model"], "runs/accelerate", plain_loop(name, epochs=2, **settings))


@every_optimizer
def test_accelerate_with_a_grad_scaler(accelerate, name):
    def scaler():
        return torch.amp.GradScaler("cpu", init_scale=2.0**23, backoff_factor=2.0**-12)

    names = page_names(name)
    accelerator = accelerate.Accelerator()
    accelerator.scaler = scaler()  # which mixed_precision="fp16" makes only on a GPU
    model = names["make_model"]()
    model, optimizer = accelerator.prepare(model, names["make_optimizer"](model))
    for batch in names["batches"]:
        with torch.autocast("cpu", torch.float16):
            loss = names["loss_of"](model, batch)
        accelerator.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
    assert_close(weights_of(model), plain_loop(name, torch.float16, scaler=scaler())[0], 1e-6)
    assert optimizer.optimizer.skipped_steps == 1


# torch.compile


@pytest.fixture
def graphs(monkeypatch):
    """Collects what Dynamo traces. Inductor would add minutes, and would never see the optimizer."""
    traced = []

    def backend(graph, inputs):
        traced.append(graph)
        return graph.forward

    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=backend))
    yield traced
    torch.compiler.reset()


def operations(graphs):
    return {getattr(node.target, "__name__", node.target) for graph in graphs for node in graph.graph.nodes}


@every_optimizer
def test_a_compiled_step_equals_an_eager_one(graphs, name):
    names = run_example("torch.compile", name)
    assert_like_plain_loop(names["model"], "runs/compiled", plain_loop(name), tolerance=0)
    assert "mse_loss" in operations(graphs)
    count = len(graphs)
    for learning_rate in 0.011, 0.012:
        names["optimizer"].param_groups[0]["lr"] = learning_rate
        names["train_step"](names["batches"][0])
    assert len(graphs) == count


def test_a_scaler_the_writer_and_a_reloaded_state_inside_a_compiled_step(graphs):
    name = "NaturalGradientSgd"  # whose hooks are replaced when a state is loaded
    names = page_names(name)
    model = names["make_model"]()
    optimizer = names["make_optimizer"](model)
    scaler = torch.amp.GradScaler("cpu")

    @torch.compile
    def train_step(step, batch):
        scaler.scale(names["loss_of"](model, batch)).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        writer.add(step)

    with optim.ReportWriter(optimizer, "log") as writer:
        for step, batch in enumerate(names["batches"], start=1):
            train_step(step, batch)
            if step == 4:
                optimizer.load_state_dict(optimizer.state_dict())
    assert_like_plain_loop(model, "log", plain_loop(name, scaler=torch.amp.GradScaler("cpu")), tolerance=0)


@pytest.mark.parametrize("name", ["Lamb", "NaturalGradientSgd"])
def test_the_step_itself_can_be_compiled_and_take_a_closure(graphs, name):
    names = page_names(name)
    model = names["make_model"]()
    optimizer = names["make_optimizer"](model)
    step = torch.compile(optimizer.step)
    for batch in names["batches"]:
        optimizer.zero_grad()
        step(lambda batch=batch: names["loss_of"](model, batch).backward())
    assert_close(weights_of(model), plain_loop(name)[0], 0)


# The installation for the optimizers alone


def required_by(*packages):
    """These installed distributions, and all that pip installs with them."""
    found = set()
    waiting = list(packages)
    while waiting:
        name = canonicalize_name(waiting.pop())
        if name not in found:
            found.add(name)
            requirements = map(Requirement, metadata.requires(name) or ())
            waiting += [each.name for each in requirements if not each.marker or each.marker.evaluate({"extra": ""})]
    return found


def modules_outside(distributions):
    owners = metadata.packages_distributions()
    return {module for module, names in owners.items() if distributions.isdisjoint(map(canonicalize_name, names))}


ALONE = """
import sys
blocked, for_writer = (set(names.split()) for names in sys.argv[1:])
sys.modules.update(dict.fromkeys(blocked))
import torch
from asr import optim
from asr.errors import UserError

model = torch.nn.Linear(3, 4)
builds = [lambda: optim.NaturalGradientSgd(model, 0.1), lambda: optim.Wrapped(model.parameters(), torch.optim.RMSprop)]
rules = optim.Adam, optim.Lamb, optim.SgdMaxChange, optim.Muon, optim.ScaledAdam
for build in builds + [lambda rule=rule: rule(model.named_parameters(), lr=0.1) for rule in rules]:
    optimizer = build()
    model(torch.randn(5, 3)).square().sum().backward()
    optimizer.step()
    assert optimizer.report.change > 0
try:
    optim.ReportWriter(optimizer, "log")
except UserError as error:
    print(error)
for name in for_writer:
    del sys.modules[name]
optim.ReportWriter(optimizer, "log").add(1)  # never closed
from asr.cli import main
main(["tensorboard", "log", "--inspect"])
"""


def test_the_optimizers_need_only_torch_and_numba_and_the_writer_three_more_packages():
    page = (ROOT / "docs/own-loop.md").read_text()
    for_optimizers, _, for_writer = (
        line.partition("#")[0].split()[2:] for line in page.splitlines() if line[:4] == "pip "
    )
    assert for_optimizers == ["torch", "numba"]
    blocked = modules_outside({"asr"} | required_by(*for_optimizers)) - sys.stdlib_module_names
    blocked_for_writer = modules_outside({"asr"} | required_by(*for_optimizers, *for_writer))
    assert {"tqdm", "scipy", "hydra", "yaml", "lhotse"} <= blocked_for_writer and "tensorboard" in blocked
    command = [sys.executable, "-c", ALONE, " ".join(blocked), " ".join(blocked - blocked_for_writer)]
    done = subprocess.run(command, capture_output=True, text=True, env=clean_environment())
    assert done.returncode == 0 and "Traceback" not in done.stderr, done.stderr
    assert f"pip install {' '.join(for_writer)}\n" in done.stdout
    assert curves_in("log")["change/total"][1] > 0
