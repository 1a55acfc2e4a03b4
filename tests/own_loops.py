"""The code of docs/own-loop.md, and what the tests of that page run in other processes."""

import re
from pathlib import Path

import torch
import torch.distributed as dist
from support import ROOT
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from asr import optim

PAGE = (ROOT / "docs/own-loop.md").read_text()
CAPS = dict(max_change_per_layer=0.03, max_change=0.04)  # small enough to act
OPTIMIZERS = {
    "Adam": lambda model: optim.Adam(model.named_parameters(), lr=0.01, **CAPS),
    "Lamb": lambda model: optim.Lamb(model.named_parameters(), lr=0.05, weight_decay=0.01, **CAPS),
    "SgdMaxChange": lambda model: optim.SgdMaxChange(model.named_parameters(), lr=0.2, momentum=0.5, **CAPS),
    "NaturalGradientSgd": lambda model: optim.NaturalGradientSgd(model, lr=0.2, momentum=0.5, **CAPS),
    "Muon": lambda model: optim.Muon(model.named_parameters(), lr=0.02, **CAPS),
    "ScaledAdam": lambda model: optim.ScaledAdam(model.named_parameters(), lr=0.1, **CAPS),
    "Wrapped": lambda model: optim.Wrapped(model.named_parameters(), torch.optim.RMSprop, lr=0.01, **CAPS),
}


def code_under(heading):
    """The first example after a heading of the page."""
    return re.search(rf"^#+ {re.escape(heading)}.*?```python\n(.*?)```", PAGE, re.DOTALL | re.MULTILINE)[1]


def page_names(optimizer=None):
    """The names that the page's first example defines, with the same weights in every model that it makes."""
    torch.manual_seed(0)
    names = {}
    exec(code_under("The optimizers in your own loop"), names)
    make_model = names["make_model"]

    def make_same_model():
        torch.manual_seed(1)
        return make_model()

    names["make_model"] = make_same_model
    if optimizer:
        names["make_optimizer"] = OPTIMIZERS.get(optimizer, optimizer)
    return names


def run_example(heading, optimizer=None):
    names = page_names(optimizer)
    exec(code_under(heading), names)
    return names


def curves_in(folder):
    """tag -> {step: value}, as TensorBoard's own reader sees them. No step may occur twice."""
    events = EventAccumulator(str(folder), {"scalars": 0}).Reload()
    curves = {tag: {event.step: event.value for event in events.Scalars(tag)} for tag in events.Tags()["scalars"]}
    assert all(len(curve) == len(events.Scalars(tag)) for tag, curve in curves.items())
    return curves


def plain_loop(optimizer_name, dtype=None, clip=None, accumulate=1, scaler=None, epochs=1):
    """The final weights, and the size of each step as measured on the weights, without any framework."""
    names = page_names(optimizer_name)
    model = names["make_model"]()
    optimizer = names["make_optimizer"](model)
    scaler = scaler or torch.amp.GradScaler("cpu", enabled=False)
    changes = {}
    for number, batch in enumerate(names["batches"] * epochs, start=1):
        with torch.autocast("cpu", dtype, enabled=dtype is not None):
            loss = names["loss_of"](model, batch)
        scaler.scale(loss / accumulate).backward()
        if number % accumulate == 0:
            before = weights_of(model)
            if clip:
                scaler.unscale_(optimizer)
                torch.nn.utils.clip_grad_norm_(model.parameters(), clip)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            changes[number // accumulate] = (weights_of(model) - before).norm().item()
    return weights_of(model), changes


def weights_of(model):
    return torch.nn.utils.parameters_to_vector(model.parameters()).detach().cpu()


def write_from_two_ranks(folder):
    """Each rank trains on its half of every batch, under DDP and then under FSDP2."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    dist.init_process_group("gloo")
    rank = dist.get_rank()
    for layout, optimizer_name, writing_rank in ("ddp", "NaturalGradientSgd", 0), ("fsdp", "Lamb", 1):
        names = page_names(optimizer_name)
        model = names["make_model"]()
        if layout == "ddp":
            model = torch.nn.parallel.DistributedDataParallel(model)
        else:
            fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
        optimizer = names["make_optimizer"](model)
        # The ranks flush at different steps, which would hang if the writer had a collective.
        with optim.ReportWriter(optimizer, Path(folder) / layout, flush_steps=2 + rank, rank=writing_rank) as writer:
            for step, batch in enumerate(names["batches"], start=1):
                optimizer.zero_grad()
                names["loss_of"](model, [tensor.chunk(2)[rank] for tensor in batch]).backward()
                optimizer.step()
                writer.add(step, loss=rank)
    dist.destroy_process_group()
