"""`asr run`: runs the stages of a recipe, once or as a sweep."""

import os
import textwrap
from argparse import Action, ArgumentParser, Namespace, RawDescriptionHelpFormatter
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any

from asr import completion
from asr.commands import COMMANDS
from asr.config_files import EXPERIMENT, ConfigFiles
from asr.errors import UserError

if TYPE_CHECKING:
    from asr.config.sweep_config import SweepConfig
    from asr.config.tree import Merged

# `asr.stages` has the same names, but importing it takes seconds.
STAGES = ("download", "prepare", "features", "lang", "train", "decode", "score")
_STAGES_AFTER_TRAINING = ("5", "decode", "6", "score")
_TOPICS_OF_INFO = ("all", "config", "defaults", "defaults-tree", "plugins", "searchpath")
_HELP_WIDTH = 100
_CACHED_CPU_KERNELS = 64


class _AddFolder(Action):
    """Appends a user's own folder to the option's list, so that a later --help lists the folder's files too."""

    def __call__(self, parser: ArgumentParser, options: Namespace, value: Any, flag: str | None = None) -> None:
        options.config_dir = [*options.config_dir, value]
        parser.epilog = _listing(ConfigFiles(options.config_dir))


def add_arguments(parser: ArgumentParser) -> None:
    parser.usage = "asr run [RECIPE] [options] [KEY=VALUE ...]"
    parser.formatter_class = RawDescriptionHelpFormatter
    parser.epilog = _listing(ConfigFiles())
    example = "such as: an4/rnnt optim=lamb seed=2. With exp_dir=FOLDER and no recipe, the run in FOLDER goes on"
    parser.add_argument("words", nargs="*", metavar="RECIPE, KEY=VALUE", help=example)
    stages = ", ".join(f"{number} {name}" for number, name in enumerate(STAGES))
    several = "do a run for each combination of values, such as: optim=adam,lamb seed=1,2,3"
    own = "a folder of your own recipes, experiments and choices, laid out like conf/"
    folder_flags = "--config-dir", "-cd", "--config-path", "-cp"
    info = f"print which files give the settings, and stop. TOPIC is one of {', '.join(_TOPICS_OF_INFO)}"
    cfg = "print the run's settings, Hydra's own or both, and stop"
    tab = f"""complete with Tab: eval "$(asr run -sc install=bash)". The shells are {", ".join(completion.SHELLS)}"""
    add = parser.add_argument
    first = add("--stage", default="0", metavar="S", help=f"the first stage, by number or name: {stages}")
    last = add("--stop-stage", "--stop_stage", default="6", metavar="S", help="the last stage")
    others = [
        add("-m", "--multirun", action="store_true", help=several),
        add(*folder_flags, action=_AddFolder, default=[], metavar="DIR", help=own),
        add("--config-name", "-cn", metavar="RECIPE", help="Hydra's way to name the recipe"),
        add("--cfg", "-c", choices=("job", "hydra", "all"), help=cfg),
        add("--package", "-p", metavar="KEY", help="with --cfg, print only this section or key"),
        add("--resolve", action="store_true", help="with --cfg, resolve the interpolations in Hydra's settings too"),
        add("--show", action="store_true", help="print the resolved settings and stop"),
        add("--info", "-i", nargs="?", const="all", choices=_TOPICS_OF_INFO, metavar="TOPIC", help=info),
        add("--shell-completion", "-sc", metavar="install=SHELL", help=tab),
        add("--hydra-help", action="help", help="the same as --help"),
    ]
    flags: dict[str, Collection[str]] = {"--help": ()}
    flags |= {flag: STAGES for action in (first, last) for flag in action.option_strings}
    flags |= {flag: list(action.choices or ()) for action in others for flag in action.option_strings}
    parser.set_defaults(flags=flags)


def _listing(files: ConfigFiles) -> str:
    """Return the end of the help, which lists the recipes and the groups."""

    def wrapped(start: str, names: Sequence[str]) -> str:
        hanging = " " * len(start)
        return textwrap.fill(", ".join(names), _HELP_WIDTH, initial_indent=start, subsequent_indent=hanging)

    lines = ["recipes:", wrapped("  ", files.recipes), "", "groups (choose with GROUP=NAME):"]
    lines += [wrapped(f"  {group}: ", choices) for group, choices in files.groups.items()]
    lines += ["", f"experiments (add with +{EXPERIMENT}=NAME):", wrapped("  ", files.experiments)]
    lines += ["", "To list your own files too, put --config-dir DIR before --help. --cfg job prints every key."]
    return "\n".join(lines)


def main(options: Namespace) -> int:
    if options.shell_completion is not None:
        print(completion.answer(options.shell_completion, options.flags), end="")
        return 0
    if (options.package or options.resolve) and not (options.cfg or options.show):
        raise UserError("--package and --resolve say what --cfg prints: add --cfg job")
    if sum(map(bool, (options.cfg, options.show, options.info))) > 1:
        raise UserError("give only one of --cfg, --show and --info")
    overrides = [word for word in options.words if "=" in word or word.startswith("~")]
    recipe = _recipe([word for word in options.words if word not in overrides], options.config_name)
    shared = _sweep_config(recipe, overrides, options)
    _limit_cached_cpu_kernels()
    return _sweep(shared, overrides, options) if shared else _run_once(recipe, overrides, options)


def _recipe(words: list[str], config_name: str | None) -> str | None:
    """Return the recipe that the words without a '=' name, or that --config-name does."""
    if config_name is not None:
        words = [config_name.removesuffix(".yaml"), *words]
    if len(words) > 1 and words[0] in COMMANDS:
        raise UserError(f"'{words[0]}' is a command, not a recipe. Start it as `asr {words[0]} ...`.")
    if len(words) > 1:
        raise UserError(
            f"'{words[1]}' is not KEY=VALUE, and the recipe is already '{words[0]}'. Quote values with spaces."
        )
    return words[0] if words else None


def _sweep_config(recipe: str | None, overrides: list[str], options: Namespace) -> "SweepConfig | None":
    """Return Hydra's settings if the command is a sweep, by -m or by hydra.mode."""
    from asr.config.command import DEFAULT_RECIPE
    from asr.config.hydra_keys import MODE, is_for_hydra
    from asr.config.remembered import remembered_run
    from asr.config.sweep_config import SweepConfig
    from asr.settings.overrides import key_of

    if not options.multirun:
        may_set_mode = options.config_dir or any(map(is_for_hydra, overrides))  # none of asr's own files sets it
        if not may_set_mode:
            return None
        if recipe is None and MODE not in map(key_of, overrides) and remembered_run(overrides):
            return None
    shared = SweepConfig.read(DEFAULT_RECIPE if recipe is None else recipe, overrides, options.config_dir)
    return shared if options.multirun or shared.is_multirun else None


def _sweep(shared: "SweepConfig", overrides: list[str], options: Namespace) -> int:
    from asr.config import flags
    from asr.config.tree import merge

    if options.info:
        flags.print_info(merge(shared.command), options.info)
        return 0
    of_hydra = flags.hydra_values(shared.command, shared.config, options.resolve) if _prints_hydra(options) else {}
    if options.cfg == "hydra":
        print(flags.as_yaml(of_hydra, options.package), end="")
        return 0

    from asr.sweep.runner import planned_runs, sweep

    if options.cfg or options.show:
        runs = planned_runs(shared, overrides, options.config_dir)
        print("---\n".join(flags.as_yaml(of_hydra | run.values, options.package) for run in runs), end="")
        return 0
    return sweep(shared, overrides, options.config_dir, options.stage, options.stop_stage)


def _prints_hydra(options: Namespace) -> bool:
    return options.cfg in ("hydra", "all")


def _run_once(recipe: str | None, overrides: list[str], options: Namespace) -> int:
    from asr.config.command import Command
    from asr.config.hydra_keys import is_for_sweeps
    from asr.config.sweep_config import varies
    from asr.config.tree import merge
    from asr.runs.log import holding_messages
    from asr.settings.overrides import key_of

    for word in overrides:
        if is_for_sweeps(word) and not (_prints_hydra(options) or options.info):
            raise UserError(f"{key_of(word)} is for the runs of a sweep: add -m")
    if recipe is None and options.stage in _STAGES_AFTER_TRAINING:
        _check_folder_exists(overrides)
    with holding_messages():
        try:
            merged = merge(Command.parse(recipe, overrides, options.config_dir))
        except UserError as error:
            if any(word.lstrip("+") in str(error) and varies(word) for word in overrides):
                raise UserError(f"{error} For a run with each value, add -m.") from None
            raise
        merged.check_key_names()  # before the stages and their libraries are imported
        if options.cfg or options.show or options.info:
            _print_settings(merged, options)
        else:
            _run_stages(merged, options)
    return 0


def _check_folder_exists(overrides: list[str]) -> None:
    """Refuse a mistyped exp_dir, which would be made for the demo and then be said to need training."""
    from asr.config.remembered import named_folder

    folder = named_folder(overrides)
    if folder and "${" not in str(folder.path) and not folder.path.exists():
        raise UserError(f"{folder.path} does not exist, so there is no run to go on with. Check the folder's name.")


def _print_settings(merged: "Merged", options: Namespace) -> None:
    from asr.config import flags
    from asr.progress import note

    if options.info:
        flags.print_info(merged, options.info)
        return
    values = flags.hydra_values(merged.command, merged.config, options.resolve) if _prints_hydra(options) else {}
    if options.cfg in ("job", "all") and merged.missing:
        note(f"{merged.missing[0]} has no value yet, so only the keys that the files and overrides set are shown")
        values |= merged.tree
    elif options.cfg != "hydra":
        from asr.compose import checked_settings

        values |= checked_settings(merged).values
    print(flags.as_yaml(values, options.package), end="")


def _run_stages(merged: "Merged", options: Namespace) -> None:
    from asr.compose import checked_settings
    from asr.stages import run_stages
    from asr.stages.launch import flushing_subnormals

    settings = checked_settings(merged)
    with flushing_subnormals():
        run_stages(settings, options.stage, options.stop_stage)


def _limit_cached_cpu_kernels() -> None:
    """Make oneDNN, and torch's layer over it, keep few of the kernels that they prepare for each shape.

    Nearly every batch has a new length. The 1,024 kernels that each would keep lie between the tensors and split up
    the free memory, so that a long training takes over twice as much of it, and slows down.
    """
    for name in "ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY":
        os.environ.setdefault(name, str(_CACHED_CPU_KERNELS))
