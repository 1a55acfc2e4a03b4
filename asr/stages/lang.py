"""Stage 3: make what the model's family needs from the training text, and write the data report."""

from functools import partial

from asr.errors import UserError
from asr.families import Lang, lang_checksums
from asr.integrity import DamagedFile
from asr.progress import warn
from asr.stages import data_report, fine_tuning, further_sets, prepare
from asr.stages.context import Context


def run(context: Context) -> None:
    corpus = prepare.prepared_corpus(context)
    lang = context.family.make_lang(corpus, fine_tuning.source_of_lang(context))
    if context.family.uses_lm() and not context.folder.model.exists():
        context.family.decoder(lang, corpus)  # a bad language model is better found before training than after it
    _repair_own_copy(context, lang)
    data_report.write(context, lang)
    further_sets.run(context)


def _repair_own_copy(context: Context, lang: Lang) -> None:
    """Write the lang into the folder of a started run again, if the copy there is damaged."""
    folder = context.folder
    if not folder.can_resume() or folder.read_info().get("training_data") != prepare.training_data(context):
        return  # training will write the lang, or refuse these data
    try:
        context.family.read_lang(folder.lang)
    except DamagedFile as damage:
        if not lang_checksums.restore(folder.lang, damage.path, partial(context.family.write_lang, lang)):
            raise UserError(
                f"{damage.finding}, and the lang that is made now is not the one that the model was trained with. "
                "Restore the file."
            ) from None
        warn(f"{damage.finding}, so it was written again")


def load(context: Context) -> Lang:
    """Return the lang that this stage has made."""
    return context.family.cached_lang(prepare.prepared_corpus(context), fine_tuning.source_of_lang(context))
