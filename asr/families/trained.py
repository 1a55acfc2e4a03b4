"""Opens the trained model in a run's folder. That needs no corpus, cache or training setting, and writes nothing."""

import os
import re
from collections.abc import Sequence
from dataclasses import fields
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import nn

from asr.devices import choose_device
from asr.errors import UserError, some, suggestion
from asr.families import Lang, family_of
from asr.inference.decoding import Decoder
from asr.runs import RunFolder
from asr.runs.used_checkpoint import UsedCheckpoint
from asr.runs.weights import SkippingInitialisation, load_weights
from asr.search import DecodeSettings
from asr.settings import ModelSettings
from asr.settings.catalogue import Catalogue
from asr.settings.overrides import Override, parse_overrides
from asr.text.lm_settings import displaced_keys
from asr.training.checkpoints import DamagedCheckpoint

# Besides the section `decode`, these are the keys that may change a trained model's transcripts.
TRANSCRIPT_KEYS = ("lm.arpa", "lm.rescore_arpa", "lm.graph_ngrams", "encoder.chunk", "features.digital_silence")
_CHANGEABLE_KEYS = (*TRANSCRIPT_KEYS, "lm.max_ngrams", "device", "cache_dir")
_CHANGEABLE_SECTIONS = re.compile(r"(decode|kernels)(\.\w+)?")


class LoadedModel(NamedTuple):
    """A model in evaluation mode on its device, with its lang and the checkpoint that its weights are from."""

    lang: Lang
    model: nn.Module
    checkpoint: UsedCheckpoint


class TrainedRun:
    """A run whose model is to be used.

    Args:
        path: The run's folder.
        overrides: Changes to the stored settings, spelt as on a command line. They may only concern decoding.
    """

    def __init__(self, path: Path, overrides: Sequence[str] = ()) -> None:
        changes = parse_overrides(overrides)
        self.folder = RunFolder(path.expanduser())
        self.settings = ModelSettings.parse(_overridden(_stored_settings(self.folder), changes))
        self.family = family_of(self.settings)
        self.device = choose_device(self.settings.device)
        self.has_other_lm = any(change.key == "lm.arpa" for change in changes)
        self.has_other_rescoring = any(change.key == "lm.rescore_arpa" for change in changes)
        if self.settings.decode.hotwords and any(change.key == "decode.hotwords" for change in changes):
            self._check_hotwords_have_effect()

    def _check_hotwords_have_effect(self) -> None:
        if reason := self.family.idle_settings().get("decode.hotwords"):
            raise UserError(f"decode.hotwords has no effect {reason}. Hotwords need a transducer and decode=beam.")

    def find_checkpoint(self) -> Path:
        """Return the file that `decode.checkpoint` names, or the one that stands in for it in an unfinished run."""
        return self.folder.find_checkpoint(self.settings.decode.checkpoint, allow_unfinished=True)

    def load(self) -> LoadedModel:
        """Read the lang, and the weights that `decode.checkpoint` and `decode.averaged` choose."""
        folder = self.folder
        checkpoint = self.find_checkpoint()
        file_before = checkpoint.stat()
        try:
            lang = self.family.read_lang(folder.lang)
        except FileNotFoundError as error:
            raise UserError(f"{error.filename} is missing. Copy the run's folder whole.") from None
        # The caller's random numbers are not ours to use up.
        with torch.random.fork_rng([]), SkippingInitialisation():
            model = self.family.build_model(*self.family.output_sizes(lang))
        try:
            load_weights(model, folder, checkpoint, self.settings.decode.averaged)
        except DamagedCheckpoint:
            raise UserError(f"{checkpoint} is damaged. Copy it again, or set another decode.checkpoint.") from None
        except (KeyError, RuntimeError):
            raise UserError(
                f"{checkpoint} does not fit the model that config.yaml and lang/ in {folder.path} describe. "
                "Take all three from the same run."
            ) from None
        used = UsedCheckpoint.of(folder, checkpoint, self.settings.decode.averaged)
        if not os.path.samestat(file_before, checkpoint.stat()):
            # Training has replaced the file meanwhile, so `used` may describe other weights than those that were read.
            return self.load()
        return LoadedModel(lang, model.to(self.device).eval().requires_grad_(False), used)

    def decoder(self, lang: Lang) -> Decoder:
        """Return the decoder, with the language model that the folder keeps or that the overrides name."""
        decoder = self.family.stored_decoder(lang, self.folder, self.has_other_lm)
        if self.has_other_rescoring and not self.has_other_lm:
            return self.family.with_other_rescoring(decoder, self.folder)
        return decoder


def _stored_settings(folder: RunFolder) -> dict[str, Any]:
    if not folder.config.is_file():
        inside = sorted(str(path.parent) for path in folder.path.glob(f"*/{folder.config.name}"))
        hint = f"Did you mean {some(inside, 3)}?" if inside else "Give the exp_dir of `asr run`."
        fault = "has no config.yaml" if folder.path.is_dir() else "is not a folder"
        raise UserError(f"{folder.path} {fault}, so it holds no run. {hint}")
    folder.read_info()  # which refuses a newer format
    tree = folder.read_config()
    if not all(isinstance(tree.get(name), dict) for name in ("model", "decode")):
        raise UserError(f"{folder.config} does not hold the settings of a run. Restore it.")
    # The device and the kernels were chosen for the machine that trained the model, which may not be this one.
    return tree | {"device": "auto", "kernels": {}, "lm": tree.get("lm") or {}}


def _overridden(tree: dict[str, Any], changes: Sequence[Override]) -> dict[str, Any]:
    for change in changes:
        _check_changeable(change)
        if change.key == "encoder.chunk" and "chunk" not in (tree.get("encoder") or {}):
            raise UserError("encoder.chunk is only for a streaming encoder, such as that of custom/streaming.")
    # As in `asr run`, single keys win over the choice of a whole group, in whichever order they are given.
    choices = [change for change in changes if change.key in ("decode", "kernels")]
    for choice in choices:
        chosen = Catalogue().read_choice(choice)
        if choice.key == "kernels" or chosen["method"] != tree["decode"].get("method"):
            tree[choice.key] |= chosen  # a run that already had this method keeps its own keys for it
    for change in changes:
        if change in choices:
            continue
        section_name, _, name = change.key.rpartition(".")
        section = tree[section_name] if section_name else tree
        if change.text is not None:
            section[name] = change.value()
        elif name in section:
            del section[name]
        else:
            raise UserError(f"~{change.key}: the run does not set that key, so there is nothing to remove")
    given = [change.key.removeprefix("lm.") for change in changes]
    if "graph_ngrams" in given and "arpa" not in given:
        raise UserError(
            "lm.graph_ngrams needs lm.arpa=FILE here, since the run's own graph is built already. To prune the run's "
            "model anew, run the recipe with --stage decode."
        )
    tree["lm"] |= dict.fromkeys(displaced_keys(given))
    if "arpa" in given:  # so that lm.arpa=null turns off any n-gram
        tree["lm"]["letter_order"] = None
    return tree


def _check_changeable(change: Override) -> None:
    if change.key == "lm.letter_order":
        raise UserError(
            "lm.letter_order cannot be set for a trained model. To change it, run the recipe with --stage decode. "
            "With lm.arpa=null, a transducer decodes without any n-gram."
        )
    if change.key not in _CHANGEABLE_KEYS and not _CHANGEABLE_SECTIONS.fullmatch(change.key):
        likely = ["decode", "kernels", "lm.arpa", "device"]
        name = change.key.rpartition(".")[2]
        if name in {field.name for field in fields(DecodeSettings)}:
            likely.append(f"decode.{name}")
        raise UserError(
            f"{change.key} cannot be set for a trained model.{suggestion(change.key, likely)} You can set decode, "
            f"decode.*, kernels, kernels.*, {', '.join(_CHANGEABLE_KEYS)}. For another lm.corpus, lm.text or "
            "lm.order, run the recipe with --stage decode."
        )
