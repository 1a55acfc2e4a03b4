"""What the tests run in processes of their own, and the faults that they inject there."""

import itertools
import multiprocessing
import os
import pkgutil
import resource
import signal
import subprocess
import sys
import time
from unittest import mock

import torch
import torch.distributed as dist

from asr.cli import main
from asr.compose import compose
from asr.errors import UserError
from asr.ops import use_kernels
from asr.optim import Adam, Lamb, Muon, ScaledAdam, SgdMaxChange, Wrapped
from asr.parallel import shards
from asr.parallel.ranks import join
from asr.parallel.settings import ParallelSettings
from asr.stages import prepared_trainer
from asr.training import precision
from asr.training.settings import TrainSettings
from asr.training.validation import Validator

CAPS = dict(max_grad_value=1.5, max_grad_norm=2.0, max_change_per_layer=0.12, max_change=0.2)
RULES = {
    "adam": lambda params: Adam(params, lr=0.1, weight_decay=0.1, **CAPS),
    "lamb": lambda params: Lamb(params, lr=0.1, **CAPS),
    "max_change": lambda params: SgdMaxChange(params, lr=0.2, momentum=0.9, cap_momentum=True, **CAPS),
    "muon": lambda params: Muon(params, lr=0.1, ns_precision="float32", **CAPS),
    "scaled_adam": lambda params: ScaledAdam(params, 2.0, 0.5, size_update_period=2, clipping_update_period=1, **CAPS),
    "torch": lambda params: Wrapped(params, torch.optim.RMSprop, lr=0.01, **CAPS),
}
SHAPES = (5, 7), (1, 3), (4, 6), (3,), (3, 3), ()  # uneven, and on some ranks empty


def command(arguments, *faults):
    """The exit status of `asr ARGUMENTS`. A fault is (function's name, the calls that it hits, action[, rank])."""
    patches = [_patch(*fault[:3]) for fault in faults if len(fault) == 3 or str(fault[3]) == os.environ.get("RANK")]
    for patch in patches:
        patch.start()
    try:
        return main([str(argument) for argument in (arguments[0], "device=cpu", *arguments[1:])])
    finally:
        mock.patch.stopall()


def commands(*calls):
    return [command(call) if isinstance(call, list) else command(*call) for call in calls]


def commands_compiling_quickly(*calls):
    """`train.compile` traces as usual, but generates no code."""
    with mock.patch("asr.training.block_wrappers._COMPILE_OPTIONS", {"dynamic": True, "backend": "aot_eager"}):
        return commands(*calls)


def commands_storing_frozen_weights_apart(*calls):
    with mock.patch("asr.runs.frozen_weights.FEWEST_BYTES", 1):
        return commands(*calls)


def precision_where_only_rank_zero_gains():
    ranks = join(ParallelSettings("ddp"), "cpu")
    speedup = mock.Mock(return_value=3.0 if ranks.is_rank_zero else 0.5)
    with mock.patch.multiple(precision, has_bf16_instructions=lambda _: True, bf16_speedup=speedup):
        model = torch.nn.Linear(1024, 1024, device="meta")
        return precision.precision_for_new_run(TrainSettings(), model, torch.device("cpu"), ranks), speedup.call_count


def validation_that_cannot_list_an_utterance():
    """The message of the error that this rank gets, if any."""
    ranks = join(ParallelSettings("ddp"), "cpu")
    dev = [mock.Mock(id="a", text="GO")]
    batch = mock.Mock(words={"a": []}, loss=0.0, frames=0, unalignable=["a"])
    report = mock.Mock(side_effect=OSError("the disk is full"))
    validate = Validator(dev, None, None, None, 1.0, 1, report, ranks, torch.device("cpu"))
    with mock.patch.object(Validator, "_batches_of_all_ranks", return_value=[batch]):
        try:
            validate(None)
        except OSError as error:
            return str(error)


def _patch(name, calls, action):
    original, numbers = pkgutil.resolve_name(name), itertools.count(1)

    def hit(*arguments, **keywords):
        if next(numbers) in calls:
            return action(lambda: original(*arguments, **keywords), *arguments)
        return original(*arguments, **keywords)

    return mock.patch(name, hit)


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def die_after(proceed, *_):
    proceed()
    die()


def freeze(*_):
    os.kill(os.getpid(), signal.SIGSTOP)


def freeze_then_proceed(proceed, *_):
    freeze()
    return proceed()


def die_in_writing(proceed, *_):
    def write_half(state, file, save=torch.save):
        save(state, file)
        file.truncate(file.tell() // 2)
        die()

    with mock.patch("torch.save", write_half):
        proceed()


def kill_workers(proceed, *_):
    proceed()
    for worker in multiprocessing.active_children():
        worker.kill()


def wait_in_first_worker(proceed, *_):
    worker = torch.utils.data.get_worker_info()
    if worker is not None and worker.id == 0:
        time.sleep(1)
    return proceed()


def terminate_group(proceed, *_):
    """Send SIGTERM from outside, as a scheduler does. A worker would obey a signal from its own parent."""
    program = f"import os, signal; os.killpg({os.getpgrp()}, signal.SIGTERM)"
    subprocess.run([sys.executable, "-S", "-c", program], check=True, start_new_session=True)
    return proceed()


def press_ctrl_c(proceed, *_):
    os.killpg(0, signal.SIGINT)
    return proceed()


def hang_up(proceed, *_):
    """As under nohup, when the terminal closes during training."""
    signal.signal(signal.SIGHUP, signal.SIG_IGN)
    signal.signal(signal.SIGALRM, lambda *_: os.kill(os.getpid(), signal.SIGHUP))
    signal.setitimer(signal.ITIMER_REAL, 0.5, 0.5)
    try:
        return proceed()
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


def require_memory(proceed, *arguments):
    assert all(each.data_ptr() for each in arguments[:4])
    return proceed()


def interrupt(*_):
    raise KeyboardInterrupt


def lose_the_audio(*_):
    raise UserError("the audio is gone")


def fill_the_disk(proceed, *_):
    resource.setrlimit(resource.RLIMIT_FSIZE, (8000, resource.RLIM_INFINITY))
    return proceed()


def exhaust_memory(*_):
    torch.empty(2**60)


def poison_gradient(proceed, *_):
    """The forward pass stays finite, so batch norm's statistics do move."""
    loss = proceed()
    return loss._replace(total=loss.total * torch.inf)


def poison_features(proceed, *_):
    features = proceed()
    features.values[0, 0, 0] = torch.nan
    return features


def take_one_update(arguments, left_open=[]):  # noqa: B006
    trainer = prepared_trainer(compose(arguments[1], arguments[2:]), torch.device("cpu"))
    left_open.append(trainer.updates())
    return len(next(next(left_open[0])).ids)


def _use_engine(engine):
    from conftest import _select
    from pytest import MonkeyPatch

    if engine == "triton":
        _select(engine, MonkeyPatch())
    return use_kernels("torch" if engine == "torch" else "fused")


def _mesh(*shape):
    if not dist.is_initialized():
        dist.init_process_group("gloo")
    return dist.init_device_mesh("cpu", shape, mesh_dim_names=("data", "tensor")[: len(shape)])


def norm_of_five_and_four():
    from torch.distributed.tensor import DTensor, Shard

    mesh = _mesh(2)
    own = torch.tensor([[1.0, 2.0], [2.0, 0.0]][dist.get_rank()])
    param = torch.nn.Parameter(DTensor.from_local(torch.zeros(2), mesh, [Shard(0)]))
    param.grad = DTensor.from_local(own, mesh, [Shard(0)])
    optimizers = [rule([param], lr=0.1) for rule in (Adam, Lamb, SgdMaxChange)]
    for optimizer in optimizers:
        optimizer.step()
    try:
        Wrapped([param], torch.optim.Adafactor).step()
    except ValueError as error:
        return [float(optimizer.report.grad_norm) for optimizer in optimizers], str(error)


def four_steps(rule, spread=lambda number, tensor: tensor):
    """Reports, weights and state. The second gradient is not finite, and the optimizer is reloaded after each step."""
    generator, reports, state = torch.Generator().manual_seed(0), [], None

    def draw():
        return [spread(number, torch.randn(shape, generator=generator)) for number, shape in enumerate(SHAPES)]

    params = list(map(torch.nn.Parameter, draw()))
    for step in range(4):
        optimizer = RULES[rule](params)
        optimizer.constrain([params[0], params[2]])
        if state:
            optimizer.load_state_dict(shards.gathered(state) if step % 2 else state)
        for param, gradient in zip(params, draw(), strict=True):
            param.grad = gradient
        if step == 1:
            shards.local(params[1].grad).fill_(torch.inf)  # which only some ranks hold
        optimizer.step()
        reports.append(optimizer.report.values)
        state = optimizer.state_dict()
    return reports, [shards.whole(param).detach() for param in params], shards.gathered(state["state"])


def four_steps_on_shards(engines):
    """By engine and rule; and the collectives that one step takes."""
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor

    mesh, results = _mesh(2, 2), {}
    layouts = (
        (mesh, [Shard(0), Shard(1)]),
        (mesh["data"], [Shard(0)]),
        (mesh, [Replicate(), Shard(1)]),
        (mesh, [Replicate(), Replicate()]),
    )

    def spread(number, tensor):
        return distribute_tensor(tensor, *layouts[number], src_data_rank=None) if number < len(layouts) else tensor

    for engine, rules in engines.items():
        for rule in rules:
            with _use_engine(engine), mock.patch("torch.distributed.all_reduce", wraps=dist.all_reduce) as all_reduce:
                results[engine, rule] = four_steps(rule, spread), all_reduce.call_count
    return results
