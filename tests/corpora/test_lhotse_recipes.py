"""corpus=lhotse runs lhotse's own recipes, here on tiny copies of their corpora."""

import inspect
import json
import shutil

import own_data
import pytest
from asr.local.lhotse_corpus import LhotseCorpus
from downloads import write_fleurs, write_gigaspeech, write_mls, write_tedlium
from own_data import speak

from asr.corpora import lhotse_recipes
from asr.errors import UserError

pytestmark = pytest.mark.slow  # lhotse's recipes take a while to import


@pytest.fixture
def survey(tmp_path):
    def run(name, **settings):
        corpus = LhotseCorpus(**{"root": str(tmp_path / "corpus"), "reserve_test": False} | settings, name=name)
        return corpus.survey(corpus.home(tmp_path / "store"))

    return run


def said(clips):
    return sorted((clip.id, clip.text, clip.speaker, clip.probe.path, clip.start, clip.duration) for clip in clips)


def test_our_readers_agree_with_lhotses_recipes(tmp_path, survey):
    mls = write_mls(tmp_path / "corpus")
    tedlium = write_tedlium(tmp_path / "corpus") / "legacy"
    for found, folder in (survey("mls", args={"opus": False}), mls), (survey("tedlium"), tedlium):
        for name, clips in found.sets.items():
            assert said(clips) == said(own_data.clips(folder / name, tmp_path / "store"))


def test_fleurs_agrees_with_lhotses_recipe(tmp_path, survey):
    tables = [write_fleurs(tmp_path / "corpus/metadata/pl_pl", part) for part in ("train", "dev", "test")]
    (tmp_path / "corpus/pl_pl").symlink_to(tables[0].parent / "audio")  # the layout that lhotse's download makes
    ours = own_data.clips(tables[1], tmp_path / "store")
    theirs = survey("fleurs", args={"languages": "pl_pl"}).sets["dev"]
    assert [(clip.text, clip.probe, clip.duration) for clip in theirs] == [(c.text, c.probe, c.duration) for c in ours]


def test_the_choice_of_parts(tmp_path, survey):
    for language in "polish", "dutch":
        write_mls(tmp_path / "corpus", language)
    own = write_fleurs(tmp_path / "own")
    args = {"opus": False}
    sets = survey("mls", args=args, train=f"polish/train+dutch/dev+{own}", dev="held-out", test="dutch/test").sets
    assert len(sets["train"]) + len(sets["dev"]) == 9
    assert all("mls_dutch/test" in clip.probe.path for clip in sets["test"])
    with pytest.raises(UserError, match=r"corpus\.train: mls has several parts named 'train': \w+/train, \w+/train"):
        survey("mls", args=args)
    with pytest.raises(UserError, match=r"corpus\.dev: .* Did you mean 'dutch/dev'.* held-out"):
        survey("mls", args=args, train="polish/train", dev="dutch/deb")


def test_the_recipe_runs_again_only_after_a_change(tmp_path, survey, monkeypatch):
    part = write_tedlium(tmp_path / "corpus") / "legacy/train"
    with (part / "stm/Ada_train.stm").open("a") as file:
        file.write("Ada_train 1 Ada 50 51 <NA> late\n")
    first = survey("tedlium")
    assert "tedlium: Removed 1 supervisions starting after the end" in first.warnings[0]
    with monkeypatch.context() as patch:
        patch.setattr("lhotse.recipes.tedlium.prepare_tedlium", None)
        assert survey("tedlium") == first
    next((tmp_path / "store").rglob("0_recordings.jsonl.gz")).write_bytes(b"")
    assert survey("tedlium") == first
    (part / "stm/Ada_train.stm").write_text("Ada_train 1 Ada 0 0.3 <NA> mended\n")
    assert "mended" in [clip.text for clip in survey("tedlium").sets["train"]]


def test_a_corpus_without_parts(tmp_path, survey):
    for number in range(4):
        speak(tmp_path / f"corpus/wavs/LJ{number}.wav")
    (tmp_path / "corpus/metadata.csv").write_text("".join(f"LJ{number}|one|one\n" for number in range(4)))
    sets = survey("ljspeech", train="all", dev="held-out", test="held-out", reserve_test=True).sets
    assert sorted(map(len, sets.values())) == [1, 1, 2]


def test_a_recipe_that_only_writes_files(tmp_path, survey, monkeypatch):
    from lhotse.recipes.tedlium import prepare_tedlium

    def write_only(corpus_dir, output_dir):
        prepare_tedlium(corpus_dir, output_dir)

    write_tedlium(tmp_path / "corpus")
    monkeypatch.setattr("lhotse.recipes.must_c.prepare_must_c", write_only)
    assert survey("must-c").sets == survey("tedlium").sets


@pytest.mark.parametrize(
    ("name", "settings", "message"),
    [
        ("tedlum", {}, "no recipe 'tedlum'. Did you mean 'tedlium'"),
        ("mls", {}, r"mls failed on .*corpus \(\w+: .*are opus=True, num_jobs=1"),
        ("mls", {"args": {"opu": False}}, r"corpus\.args\.opu cannot be given.* Did you mean 'opus'"),
        ("heroico", {}, r"needs corpus\.args\.transcript_dir"),
        ("fleurs", {}, "found no recordings with transcripts"),
        ("mls", {"root": "nowhere"}, "nowhere is not a folder"),
        ("mls", {"root": None}, "root has no value"),
    ],
)
def test_a_wrong_setting_gets_one_message(tmp_path, survey, name, settings, message):
    write_mls(tmp_path / "corpus")
    with pytest.raises(UserError, match=message):
        survey(name, **settings)


def test_every_recipe_of_lhotse_can_be_called(tmp_path):
    """No recipe is run, since some would download. Each must be found, and take the arguments that it would get."""
    names = lhotse_recipes.recipe_names()
    assert len(names) > 90
    for name in names:
        recipe = lhotse_recipes._find_recipe(name)
        needed = {
            key: "" for key, each in lhotse_recipes._open_arguments(recipe, {}).items() if each.default is each.empty
        }
        keywords = lhotse_recipes._keywords(name, recipe, tmp_path, needed, tmp_path / "output")
        inspect.signature(recipe).bind(**keywords)
        assert tmp_path in keywords.values() or [tmp_path] in keywords.values(), name


def test_a_whole_run_moves_and_is_evaluated(tmp_path, asr_command, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_mls(tmp_path / "corpus")
    command = ["run", "custom/rnnt", "corpus=lhotse", "corpus.name=mls", "corpus.args.opus=false", "exp_dir=run"]
    command += [*own_data.TINY, "train.max_steps=2", "corpus.test=dev", "decode=greedy"]
    status, _, err = asr_command(*command, "corpus.root=corpus")
    assert status == 0 and "train: 3 utterances, 2 speakers" in err, err
    shutil.move("corpus", "moved")
    status, _, err = asr_command(*command, "corpus.root=moved")
    assert status == 0, err
    (tmp_path / "moved/mls_polish/test/transcripts.txt").write_text("7_2_000000\tone two\n8_2_000001\t?\n")
    giga = write_gigaspeech(tmp_path / "giga")
    status, _, err = asr_command("eval", "run", "polish/test", f"{giga}:S", f"{giga}:DEV", "--out", "scores")
    assert status == 0 and "1 utterance(s) of polish/test are set aside" in err, err
    assert {"test", "GigaSpeech-S", "GigaSpeech-DEV"} <= json.loads(
        (tmp_path / "scores/results.json").read_text()
    ).keys()
