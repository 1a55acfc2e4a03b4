"""Writes a pretrained model as the folder of a run."""

from pathlib import Path

import torch

from asr.families import family_of
from asr.importing.parakeet_settings import describe
from asr.importing.parakeet_weights import convert_weights
from asr.importing.source import Source
from asr.importing.vocabulary import read_vocabulary
from asr.inference.pieces import Lengths
from asr.runs import RunFolder
from asr.runs.kept import keep_lengths
from asr.runs.provenance import provenance
from asr.runs.whole_folder import check_is_free, check_room_for, made_in_one_step
from asr.text.transducer_lang import Lang

# Parakeet was trained on utterances of up to 40 seconds, and gains from context, so long recordings get long pieces.
_LENGTHS = Lengths(typical=15.0, longest=30.0)


def import_model(name_or_folder: str, exp_dir: Path) -> RunFolder:
    """Make the run `exp_dir` from a Parakeet model. The folder is either made whole, or left as it was."""
    check_is_free(exp_dir)
    source = Source(name_or_folder)
    described = describe(source)
    settings = described.settings
    vocabulary = read_vocabulary(source, described.classes, described.blank)
    lang = Lang(vocabulary.units, None)
    family = family_of(settings)
    with torch.device("meta"):
        model = family.build_model(*family.output_sizes(lang))
    origin = {
        "source": source.name,
        "revision": source.revision,
        "architecture": described.architecture,
        "licence": source.licence(),
    }
    with made_in_one_step(exp_dir) as folder:
        check_room_for(sum(tensor.nbytes for tensor in model.state_dict().values()), exp_dir)
        weights = convert_weights(source, model.state_dict(), vocabulary.their_ids)
        folder.write_final_model({"model": weights, "average": weights})  # which stores each tensor once
        family.write_lang(lang, folder.lang)
        keep_lengths(folder, _LENGTHS)
        folder.write_values(settings.values)
        parameters = sum(parameter.numel() for parameter in model.parameters())
        facts = {"recipe": settings.recipe, "imported": origin, "synthetic": False, "parameters": parameters}
        folder.write_info(**facts, steps=0, **provenance(torch.device("cpu")))
    return RunFolder(exp_dir)
