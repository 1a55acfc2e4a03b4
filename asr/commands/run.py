"""`asr run`: runs the stages of a recipe, once or as a sweep."""

from argparse import ArgumentParser, Namespace

from asr.errors import UserError


def add_arguments(parser: ArgumentParser) -> None:
    parser.usage = "asr run [RECIPE] [options] [KEY=VALUE ...]"
    parser.add_argument("words", nargs="*", metavar="RECIPE, KEY=VALUE", help="such as: an4/rnnt optim=lamb seed=2")
    stages = "0 download, 1 prepare, 2 features, 3 lang, 4 train, 5 decode, 6 score"
    parser.add_argument("--stage", default="0", metavar="S", help=f"the first stage, by number or name: {stages}")
    parser.add_argument("--stop-stage", "--stop_stage", default="6", metavar="S", help="the last stage")
    several = "do a run for each combination of values, such as: optim=adam,lamb seed=1,2,3"
    parser.add_argument("-m", "--multirun", action="store_true", help=several)
    own = "a folder of your own recipes and choices, laid out like conf/"
    parser.add_argument("--config-dir", action="append", default=[], metavar="DIR", help=own)
    parser.add_argument("--show", action="store_true", help="print the resolved settings and stop")


def main(options: Namespace) -> int:
    overrides = [word for word in options.words if "=" in word or word.startswith("~")]
    recipes = [word for word in options.words if word not in overrides]
    if len(recipes) > 1:
        raise UserError(
            f"'{recipes[1]}' is not KEY=VALUE, and the recipe is already '{recipes[0]}'. Quote values with spaces."
        )
    recipe = recipes[0] if recipes else None
    if options.multirun:
        from asr.sweep.runner import sweep

        return sweep(recipe or "demo", overrides, options.config_dir, options.stage, options.stop_stage, options.show)
    return _run_once(recipe, overrides, options)


def _run_once(recipe: str | None, overrides: list[str], options: Namespace) -> int:
    import yaml

    from asr.compose import compose
    from asr.runs.log import holding_messages
    from asr.settings.overrides import key_of
    from asr.stages import run_stages
    from asr.stages.launch import flushing_subnormals

    if any(key_of(word) == "hydra/launcher" for word in overrides):
        raise UserError("hydra/launcher starts the runs of a sweep: add -m")
    with holding_messages():
        try:
            settings = compose(recipe, overrides, options.config_dir)
        except UserError as error:
            if any(word in str(error) and _has_several_values(word, options.config_dir) for word in overrides):
                raise UserError(f"{error} For a run with each value, add -m.") from None
            raise
        if options.show:
            print(yaml.safe_dump(settings.values, sort_keys=False, allow_unicode=True), end="")
        else:
            with flushing_subnormals():
                run_stages(settings, options.stage, options.stop_stage)
    return 0


def _has_several_values(word: str, config_dirs: list[str]) -> bool:
    from asr.sweep.grid import alternatives

    try:
        return len(alternatives(word, config_dirs)) > 1
    except UserError:
        return False
