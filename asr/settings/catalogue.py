"""Checks the recipe and the choices that a command names against the files that there are, and reads such files."""

from typing import Any

import yaml

from asr.config_files import EXPERIMENT, ConfigFiles
from asr.errors import UserError, suggestion
from asr.settings.overrides import Override


class Catalogue(ConfigFiles):
    """The YAML files that a command can name, with the checks of those names."""

    def has_recipe(self, recipe: str) -> bool:
        """Return whether there is such a recipe. A user may keep whole recipes in a folder named experiment."""
        if recipe in self.recipes:
            return True
        group, _, name = recipe.partition("/")
        return group == EXPERIMENT and name in self.experiments and self._stands_alone(recipe)

    def _stands_alone(self, name: str) -> bool:
        """Return whether a file brings a whole set of settings, and does not only change those of a recipe."""
        try:
            values = self.read(name)
            included = [entry for entry in values.get("defaults", []) if entry != "_self_"]
            return "_target_" in values.get("loss", {}) or any("override " not in str(entry) for entry in included)
        except (yaml.YAMLError, AttributeError, TypeError):
            return True  # Hydra will say what is wrong with the file

    def check_recipe(self, recipe: str) -> None:
        if self.has_recipe(recipe):
            return
        experiment = recipe.removeprefix(f"{EXPERIMENT}/")
        if experiment in self.experiments:
            raise UserError(f"'{recipe}' is an experiment, not a recipe. Write RECIPE +{EXPERIMENT}={experiment}.")
        hint = suggestion(recipe, self.recipes)
        raise UserError(f"there is no recipe '{recipe}'.{hint} The recipes are {', '.join(self.recipes)}.")

    def check_choice(self, choice: Override) -> None:
        """Raise `UserError` unless an override such as optim=lamb names a file of its group."""
        options = self.options(choice.key)
        if choice.text is None:
            raise UserError(f"{choice}: a group cannot be removed. Choose one of {', '.join(options)}.")
        if choice.text not in options:
            hint = suggestion(choice.text, options)
            raise UserError(
                f"there is no {choice}.{hint} The choices are {', '.join(options)}. "
                "For a file of your own, add --config-dir DIR."
            )

    def read(self, name: str) -> dict[str, Any]:
        """Read one file as plain YAML, without Hydra's defaults lists and interpolations."""
        return dict(yaml.safe_load((self.folder_of(name) / f"{name}.yaml").read_bytes()))

    def read_choice(self, choice: Override) -> dict[str, Any]:
        """Read the file that an override such as decode=beam names."""
        self.check_choice(choice)
        return self.read(f"{choice.key}/{choice.text}")
