"""Makes sure that a run goes on with the data that it started with. Data is known by its content, wherever it lies."""

from collections.abc import Mapping

from asr.errors import UserError
from asr.progress import note, warn
from asr.runs import RunFolder, changes
from asr.runs.changes import Change
from asr.settings.keys import PLACE_KEYS
from asr.stages import prepare, sounds
from asr.stages.context import Context

_DEV = "corpus.dev"


def check_same_data(context: Context) -> None:
    """Refuse to go on with a run whose corpus, noise or impulse responses have changed."""
    check_same_corpus(context)
    folder = context.folder
    if not folder.can_resume():
        return
    recorded = folder.read_info().get("sound_data", {})
    for key, content in sounds.contents(context).items():
        if recorded.get(key) != content:
            raise UserError(
                f"{folder.path} was trained with other recordings than {key} holds now. Set another exp_dir, or "
                f"restore the folder.{_listed(_moves(context))}"
            )


def check_same_corpus(context: Context) -> None:
    """Refuse to go on with a run whose training data has changed, or that is given another dev set."""
    folder = context.folder
    if not folder.can_resume():
        return
    moves = _moves(context)
    if folder.read_info().get("training_data") != prepare.training_data(context):
        raise UserError(
            f"{folder.path} was trained on other data than the corpus holds now: "
            f"audio, transcripts or lexicon differ. Set another exp_dir, or restore the data.{_listed(moves)}"
        )
    if _DEV in moves and _dev_fingerprint(folder) not in (None, prepare.contents(context)["dev"]):
        raise UserError(
            f"{folder.path} was validated on other data than {_DEV} holds now. Set another exp_dir, or score this "
            f"set with `asr eval`.{_listed(moves)}"
        )


def accept_data(context: Context) -> None:
    """Check that the data is the run's own, and have the run remember where it has moved. Only rank 0 may call this."""
    check_same_data(context)
    folder = context.folder
    moves = _moves(context)
    for key, (before, now) in moves.items():
        if changes.is_same_path(before, now) or not folder.can_resume():
            continue
        if key == _DEV and _dev_fingerprint(folder) is None:
            warn(f"{key}={now} is taken for {before}, though the run has no record of that set's content")
        else:
            note(f"{key}={now} holds the data that the run had in {before}")
    changes.adopt(folder, moves)


def _moves(context: Context) -> dict[str, Change]:
    return changes.pending(context.folder, context.settings, PLACE_KEYS)


def _dev_fingerprint(folder: RunFolder) -> str | None:
    """Return the fingerprint of the run's dev set. A run of the first release has it only once it has decoded dev."""
    return folder.decoded("dev").read_record().get("content") or folder.read_info().get("dev_data")


def _listed(moves: Mapping[str, Change]) -> str:
    return "".join(f"\n  {key}: {before} there, {now} now" for key, (before, now) in moves.items())
