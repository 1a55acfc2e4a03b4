"""asr run"""

from argparse import Namespace

import torch
import yaml

from asr.compose import compose
from asr.errors import UserError
from asr.stages import run_stages


def main(options: Namespace) -> int:
    overrides = [word for word in options.words if "=" in word or word.startswith("~")]
    recipes = [word for word in options.words if word not in overrides]
    if len(recipes) > 1:
        raise UserError(
            f"'{recipes[1]}' is not KEY=VALUE, and the recipe is already '{recipes[0]}'. Quote values with spaces."
        )
    settings = compose(recipes[0] if recipes else "demo", overrides, options.config_dir)
    if options.show:
        print(yaml.safe_dump(settings.values, sort_keys=False, allow_unicode=True), end="")
        return 0
    # Subnormal numbers turn up as a model grows confident, and slow a CPU several times over.
    torch.set_flush_denormal(True)
    try:
        run_stages(settings, options.stage, options.stop_stage)
    finally:
        torch.set_flush_denormal(False)
    return 0
