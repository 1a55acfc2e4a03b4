"""Stage 3: make what the model's family needs from the training text, and write the data report."""

from asr.families import Lang
from asr.stages import data_report, fine_tuning, prepare
from asr.stages.context import Context


def run(context: Context) -> None:
    corpus = prepare.prepared_corpus(context)
    lang = context.family.make_lang(corpus, fine_tuning.source_of_lang(context))
    if context.family.uses_lm() and not context.folder.model.exists():
        context.family.decoder(lang, corpus)  # a bad language model is better found before training than after it
    data_report.write(context, lang)


def load(context: Context) -> Lang:
    """Return the lang that this stage has made."""
    return context.family.cached_lang(prepare.prepared_corpus(context), fine_tuning.source_of_lang(context))
