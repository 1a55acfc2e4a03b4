"""Finds and reads the files of a pretrained model. Only JSON, the model card and safetensors files are opened."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import huggingface_hub
import yaml
from huggingface_hub.constants import HF_HUB_CACHE
from huggingface_hub.errors import HFValidationError, HTTPError, LocalEntryNotFoundError, RepositoryNotFoundError
from safetensors import SafetensorError, safe_open
from torch import Tensor

from asr.errors import UserError, explaining_full_disk
from asr.files import all_lines

EXAMPLE = "nvidia/parakeet-tdt-0.6b-v3"
CONFIG = "config.json"
TOKENIZER = "tokenizer.json"
PROCESSORS = ("processor_config.json", "preprocessor_config.json")  # earlier versions of transformers wrote the second
_CARD = "README.md"
_WEIGHTS = "model.safetensors"
_INDEX = f"{_WEIGHTS}.index.json"
_LARGEST_TEXT = 2**26  # in bytes
_NEMO = (
    "NeMo's own format holds pickles, which asr does not open. Use a model in Hugging Face's format, such as "
    f"{EXAMPLE}, or convert this one with convert_nemo_to_hf.py from the repository of transformers."
)


class Source:
    """A model in a folder, or on the Hugging Face Hub. Its weights are downloaded only when they are asked for.

    Args:
        given: The folder or the name, as the user has typed it.

    Attributes:
        name: The model's name on the Hub, or the name of its folder.
        revision: The commit on the Hub, or None for a folder.
        folder: The folder that holds its files.
    """

    def __init__(self, given: str) -> None:
        self._given = given
        self.revision: str | None = None
        path = Path(given).expanduser()
        if given.endswith(".nemo"):
            raise UserError(f"{given} cannot be imported. {_NEMO}")
        if os.path.isfile(path):
            raise UserError(f"{given} is a file. Name the folder that holds {CONFIG}, {TOKENIZER} and the weights.")
        if os.path.isdir(path):
            self.name = Path(os.path.abspath(path)).name
            self.folder = path
        else:
            self.name = given
            self.folder = _download(given, None, [CONFIG, TOKENIZER, *PROCESSORS, _CARD, _INDEX])
            self.revision = self.folder.name
        if not self.has(CONFIG):
            hint = f"If it is a .nemo file: {_NEMO}" if self.revision or any(path.glob("*.nemo")) else "Check the path."
            raise UserError(f"{given} has no {CONFIG}, so it is no model in Hugging Face's format. {hint}")

    def __str__(self) -> str:
        return self._given

    def has(self, name: str) -> bool:
        return (self.folder / name).is_file()

    def read_text(self, name: str) -> str:
        if not self.has(name):
            raise UserError(f"{self} has no {name}. Copy the model whole, with the files of its processor.")
        return "\n".join(all_lines(self.folder / name, _LARGEST_TEXT, "Restore it."))

    def read_json(self, name: str) -> dict[str, Any]:
        try:
            content = json.loads(self.read_text(name))
        except json.JSONDecodeError as error:
            raise UserError(f"{self.folder / name} is not valid JSON ({error}). Restore it.") from None
        if not isinstance(content, dict):
            raise UserError(f"{self.folder / name} must hold a JSON object. Restore it.")
        return content

    def licence(self) -> str | None:
        """Return the licence that the head of the model card states, if it states one."""
        if not self.has(_CARD):
            return None
        try:
            facts = huggingface_hub.RepoCard(self.read_text(_CARD), ignore_metadata_errors=True).data
        except (yaml.YAMLError, ValueError):
            raise UserError(f"{self.folder / _CARD} does not begin with valid YAML. Restore it.") from None
        stated = facts.get("license_name") or facts.get("license")
        if isinstance(stated, list):
            return ", ".join(map(str, stated))
        return str(stated) if stated else None

    def weight_files(self) -> dict[str, Path]:
        """Return the file that holds each tensor, by the tensor's name."""
        names = self._names_of_weight_files()
        if self.revision:
            _download(self.name, self.revision, names)
        files: dict[str, Path] = {}
        for name in names:
            if not self.has(name):
                raise UserError(
                    f"{self} has no {name}. Copy the model whole. Only safetensors files are read, since "
                    "pytorch_model.bin and .nemo files hold pickles."
                )
            with _opened(self.folder / name) as file:
                files |= dict.fromkeys(file.keys(), self.folder / name)
        return files

    def _names_of_weight_files(self) -> list[str]:
        if self.has(_WEIGHTS) or not self.has(_INDEX):
            return [_WEIGHTS]
        shards = self.read_json(_INDEX).get("weight_map")
        if not isinstance(shards, dict) or any(name != os.path.basename(str(name)) for name in shards.values()):
            raise UserError(f"{self.folder / _INDEX}: weight_map must name files in the same folder. Restore it.")
        return sorted(set(shards.values()))


def read_tensor(path: Path, name: str) -> Tensor:
    """Read one tensor. The file is mapped anew each time, so that what was read before does not stay in memory."""
    with _opened(path) as file:
        return file.get_tensor(name).clone()


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, framework="pt") as file:
            yield file
    except SafetensorError as error:
        raise UserError(
            f"{path} is no whole safetensors file ({error}). Download it again; in a clone, run `git lfs pull`."
        ) from None


def _download(name: str, revision: str | None, files: list[str]) -> Path:
    """Fetch those of the files that the model has into the Hub's cache, unless they are there. Return their folder."""
    try:
        with explaining_full_disk(f"the download of {name} into {HF_HUB_CACHE}"):
            return Path(huggingface_hub.snapshot_download(name, revision=revision, allow_patterns=files))
    except HFValidationError:
        raise UserError(f"{name} is neither a folder nor the name of a model, such as {EXAMPLE}") from None
    except RepositoryNotFoundError:
        raise UserError(
            f"{name} is neither a folder nor a model that the Hugging Face Hub offers you. Check the spelling. "
            "For a private or gated model, run `hf auth login` first."
        ) from None
    except (LocalEntryNotFoundError, HTTPError) as error:
        reason = str(error.__cause__ or error).strip().partition("\n")[0]
        raise UserError(
            f"{name} is no folder, and cannot be downloaded from the Hugging Face Hub ({reason}). Check the name and "
            f"the network. Or run `hf download {name} --local-dir DIR` on another machine, and import that folder."
        ) from None
