"""A damaged file of the lang in a run's folder is named, and the run's command writes it again."""

import shutil
from pathlib import Path

import pytest
from faulty_files import DAMAGES, damage, damaged
from released import stored_runs

from asr.errors import UserError
from asr.families import family_of
from asr.runs import RunFolder
from asr.text.units import Units, UnitSettings

RELEASED = Path(stored_runs.__file__).parent / "22267bf"
FILES = {"transducer": ["tokens.txt", "lexicon.txt"], "chain": ["lang.json", "graphs.npz"]}
GROSS_DAMAGES = ("zeroed", "emptied", "removed")


@pytest.fixture
def copy_of(tmp_path, monkeypatch):
    """Copies a released run, whose lang has no checksums, to where its command expects it."""
    monkeypatch.chdir(tmp_path)
    stored_runs.write_corpus(Path("corpus"))
    return lambda name: RunFolder(shutil.copytree(RELEASED / name / "finished", Path("run")))


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("has_checksums", [True, False])
def test_each_damaged_file_is_named(tmp_path, name, has_checksums):
    folder = RunFolder(shutil.copytree(RELEASED / name / "finished", tmp_path / "run"))
    family = family_of(folder.read_settings())
    if has_checksums:
        family.write_lang(family.read_lang(folder.lang), folder.lang)
    for path in (folder.lang / file for file in FILES[name]):
        for kind in DAMAGES if has_checksums else GROSS_DAMAGES:
            with damaged(path, kind), pytest.raises(UserError, match=rf"^{path} is .*Restore it"):
                family.read_lang(folder.lang)
    family.read_lang(folder.lang)


def test_word_pieces_without_checksums_must_fit_their_tokens(tmp_path):
    Units.fit(["the cat sat", "a cat and the hat"] * 3, UnitSettings("sentencepiece", 13)).save(tmp_path)
    for name in "tokens.txt", "pieces.model":
        for kind in *GROSS_DAMAGES, "cut short":
            with damaged(tmp_path / name, kind), pytest.raises(UserError, match=name):
                Units.load(tmp_path, "sentencepiece")


@pytest.mark.parametrize("arguments", [["transcribe", "run", "corpus/wav/test/an0-z-b.wav"], ["export", "run", "out"]])
def test_an_empty_tokens_txt_gives_one_message(copy_of, asr_command, arguments):
    damage(copy_of("transducer").lang / "tokens.txt", "emptied")
    status, out, err = asr_command(*arguments)
    assert status == 2 and not out and "run/lang/tokens.txt is empty. Restore it" in err.splitlines()[-1]


@pytest.mark.parametrize("file", ["lm/HCLG.fst", "lm/words.txt"])
@pytest.mark.slow
def test_a_zeroed_graph_never_reaches_the_search(copy_of, asr_command, file):
    damage(path := copy_of("chain").lang / file, "zeroed")
    status, _, err = asr_command("transcribe", "run", "corpus/wav/test/an0-z-b.wav")
    assert status == 2 and f"{path} is damaged" in err


@pytest.mark.parametrize(
    ("name", "files"), [("transducer", ["tokens.txt"]), ("chain", ["graphs.npz", "lm/HCLG.fst"])], ids=FILES
)
@pytest.mark.slow
def test_the_runs_command_writes_it_again(copy_of, asr_command, name, files):
    folder = copy_of(name)
    for file in files:
        damage(folder.lang / file, "zeroed")
    status, _, err = asr_command(*stored_runs.command(name))
    assert status == 0 and f"{files[0]} is damaged" in err and "so it was written again" in err, err
    for file in files:
        assert (folder.lang / file).read_bytes() == (RELEASED / name / "finished/lang" / file).read_bytes()


@pytest.mark.parametrize("has_checksums", [True, False])
@pytest.mark.slow
def test_it_is_not_replaced_by_another_lang(copy_of, asr_command, has_checksums):
    folder = copy_of("transducer")
    lexicon = folder.lang / "lexicon.txt"
    lexicon.write_text(lexicon.read_text().replace("T UW", "UW T"))  # as if another release had made it
    if has_checksums:
        family = family_of(folder.read_settings())
        family.write_lang(family.read_lang(folder.lang), folder.lang)
    damage(folder.lang / "tokens.txt", "emptied")
    status, _, err = asr_command(*stored_runs.command("transducer"))
    assert status == 2 and "is not the one that the model was trained with" in err and "UW T" in lexicon.read_text()
