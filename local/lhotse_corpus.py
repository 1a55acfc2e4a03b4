"""Any corpus that lhotse has a recipe for. docs/lhotse.md has the rules."""

import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from asr.local.custom import HELD_OUT, Custom

from asr.corpora import lhotse_recipes
from asr.corpora.locating import LocatedSet
from asr.corpora.sources.paths import choose_part, find_paths, matching_parts
from asr.data.corpus import Inputs
from asr.data.utterance import SETS
from asr.errors import UserError


@dataclass(frozen=True)
class LhotseCorpus(Custom):
    """A corpus on disk that one of lhotse's recipes prepares. Its manifests are then read like your own.

    Attributes:
        root: The corpus's folder, as the recipe expects it. Nothing is downloaded.
        train: The part of the corpus that the model is trained on. Join several parts, or files of your own, with `+`.
        dev: The part that is used for validation, or `held-out` to take it out of the training data.
        test: The part that is used for the final scores, or `held-out` to take it out of the training data.
        name: The name of lhotse's recipe, such as `tedlium` or `mls`.
        args: The further arguments of the recipe's function, each given as `corpus.args.NAME`.
    """

    train: str = "train"
    dev: str = "dev"
    test: str = "test"
    name: str = ""
    args: dict[str, Any] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.name:
            raise UserError("name has no value: add corpus.name=NAME, one of lhotse's recipes, such as tedlium")
        if not self.root:
            raise UserError(f"root has no value: add corpus.root=DIR, the folder that holds {self.name}")

    def usual_spelling(self, name: str) -> str:
        return str(getattr(self, name))

    def home(self, root: Path) -> Path:
        if not self._folder.is_dir():
            raise UserError(
                f"corpus.root: {self.root} is not a folder. Name the one that holds {self.name}. "
                "`lhotse download` fetches many corpora."
            )
        self.mixture()  # refuses weights that do not fit
        return root

    @property
    def _folder(self) -> Path:
        return Path(os.path.expanduser(str(self.root))).resolve()

    def _training_corpora(self) -> list[str]:
        return self.train.split("+")

    def _inputs(self, sets: Iterable[LocatedSet]) -> Inputs:
        inputs = super()._inputs(sets)
        inputs.consulted += lhotse_recipes.consulted(self._folder, self.args or {})
        return inputs

    def _located_sets(self, store: Path) -> dict[str, LocatedSet]:
        prepared = lhotse_recipes.prepare(self.name, self._folder, self.args or {}, store)
        named = [name for name in SETS if getattr(self, name) != HELD_OUT]
        paths = {name: self._manifests(name, prepared.manifests) for name in named}
        sets = {name: self.read_set(each, store) for name, each in paths.items()}
        sets["train"].warnings[:0] = prepared.warnings
        return sets

    def _manifests(self, name: str, parts: dict[str, Path]) -> list[Path]:
        """Return the manifests of a set. Each word is a part of the corpus or, failing that, the user's own path."""
        paths = []
        for word in getattr(self, name).split("+"):
            own_files = [] if matching_parts(word, parts) else find_paths(word, [Path()])
            try:
                paths += own_files or [parts[choose_part(word, parts, self.name)]]
            except UserError as error:
                held_out = "" if name == "train" else f" The value {HELD_OUT} takes this set out of the training data."
                raise UserError(f"corpus.{name}: {error}{held_out}") from None
        return paths
