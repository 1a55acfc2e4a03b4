"""asr doctor"""

import tempfile
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from asr.child_process import ChildFailed, ChildProcess
from asr.doctor import environment
from asr.doctor.markdown import SECTIONS
from asr.errors import UserError, check_choice, check_range
from asr.files import make_folder
from asr.processes import interruptible

if TYPE_CHECKING:
    import torch

_SECONDS_PER_CHECK = 180
_SECONDS_TO_END = 20  # kept back from the report's time, to kill a child that hangs and to clean up


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--report", metavar="DIR",
        help="try every op at real sizes, time it, train the demo, and write report.md and report.json here",
    )  # fmt: skip
    parser.add_argument("--device", choices=["auto", "cpu", "cuda"], help="the device of the report")
    parser.add_argument(
        "--sizes", choices=["full", "small", "tiny"], help="the report's sizes: by default full on a GPU, else small"
    )
    parser.add_argument("--minutes", type=float, help="the time within which the report ends: by default 10")
    parser.add_argument("--skip", metavar="SECTION,…", help=f"leave out some of {', '.join(SECTIONS)}")


def main(options: Namespace) -> int:
    started = time.monotonic()
    _check_options(options)
    print(f"{environment.describe_platform()}\nPackages")
    imports = [_check(name, partial(environment.imported_version, name)) for name in environment.REQUIRED_PACKAGES]
    if not all(imports):
        print("A package does not import. Install asr into a clean virtual environment, as ./run.sh does.")
        return 1
    print(f"Back ends\n  native: numba on a CPU, Triton ({environment.installed_version('triton')}) on a GPU")
    print(f"  k2: {environment.describe_k2()}")
    with interruptible(), tempfile.TemporaryDirectory() as scratch:
        passed = _report(options, Path(scratch), started) if options.report else _quick_checks(Path(scratch))
    return 0 if passed else 1


def _check_options(options: Namespace) -> None:
    for name in "device", "sizes", "minutes", "skip":
        if getattr(options, name) is not None and not options.report:
            raise UserError(f"--{name} belongs to the report: add --report DIR")
    check_range("--minutes", options.minutes, 1, 24 * 60)
    for section in _skipped_sections(options):
        check_choice("--skip", section, *SECTIONS)
    if options.report:
        make_folder(Path(options.report).expanduser(), "--report")


def _skipped_sections(options: Namespace) -> list[str]:
    return (options.skip or "").replace(",", " ").split()


def _check(label: str, check: Callable[[], str]) -> bool:
    try:
        print(f"  ok    {label}: {check()}", flush=True)
    except Exception as error:  # whatever is wrong, the other checks should still run
        kind = "" if isinstance(error, ChildFailed) else f"{type(error).__name__}: "
        print(f"  FAIL  {label}: {kind}{' '.join(str(error).split())[:400]}", flush=True)
        return False
    return True


def _report(options: Namespace, scratch: Path, started: float) -> bool:
    from asr.devices import choose_device, device_name
    from asr.doctor.report import Report

    device = choose_device(options.device or "auto")
    sizes = options.sizes or ("full" if device.type == "cuda" else "small")
    folder = Path(options.report).expanduser()
    print(f"{device}: {device_name(device)}, at {sizes} sizes", flush=True)
    report = Report(folder, device, sizes, 60 * (options.minutes or 10) - _SECONDS_TO_END, started)
    passed = report.run(scratch, _skipped_sections(options))
    print(f"{'No check failed' if passed else 'A check failed'}. The report is {folder / 'report.md'}")
    return passed


def _quick_checks(scratch: Path) -> bool:
    import torch

    from asr.devices import device_name
    from asr.doctor.reference_checks import KERNELS

    cpu = torch.device("cpu")
    print(f"cpu: {device_name(cpu)}")
    results = [_check(label, partial(check, cpu)) for label, check in KERNELS.items()]
    for index in range(torch.cuda.device_count()):
        results += _quick_checks_on_gpu(torch.device("cuda", index), scratch)
    if not torch.cuda.is_available():
        print(f"cuda: torch {torch.__version__} sees no GPU, so the Triton kernels were not checked")
    print("All checks passed." if all(results) else f"{results.count(False)} check(s) failed.")
    return all(results)


def _quick_checks_on_gpu(device: "torch.device", scratch: Path) -> list[bool]:
    """Run each check in a child process, so that a kernel that hangs or crashes fails only its own check."""
    from asr.devices import device_name
    from asr.doctor.reference_checks import KERNELS, check_on_gpu, crowded_lstm
    from asr.doctor.training_runs import steps_without_waiting
    from asr.ops.kernels import obstacle

    print(f"{device}: {device_name(device)}")
    checks = dict(KERNELS)
    with closing(ChildProcess()) as child:
        try:
            reason = child.call(obstacle, device, seconds=_SECONDS_PER_CHECK)
        except ChildFailed as error:
            reason = f"a process that tried the smallest Triton kernel failed: {error}"
        if reason:
            print(f"  The fused kernels cannot run, since {reason}. These checks are of stock torch.")
        else:
            checks["LSTM, a large batch in bf16"] = crowded_lstm
            checks["training steps without a wait"] = partial(steps_without_waiting, scratch=scratch)
        run = partial(child.call, check_on_gpu, device, "torch" if reason else "fused", seconds=_SECONDS_PER_CHECK)
        return [_check(label, partial(run, check)) for label, check in checks.items()]
