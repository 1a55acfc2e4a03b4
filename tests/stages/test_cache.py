"""The cache never gives a wrong result in silence, whatever happens to its files or to the corpus."""

import json
import os
import re
import shutil
import tarfile
from pathlib import Path

import pytest
import soundfile
from faulty_files import DAMAGES, damage, damaged, read_only, room_for
from own_data import TINY, command, write_folder
from support import tone_chain_recipe, tone_recipe, write_tone_corpus

from asr.cli import main
from asr.corpora import probe_store
from asr.errors import UserError
from asr.families import chain_graph, chain_lang
from asr.features.store import FeatureStore
from asr.graphs import hclg
from asr.runs import cache_digests
from asr.runs.cache import find_entry
from asr.stages import features, prepare, train

UP_TO_LANG = "--stop-stage", "lang"


@pytest.fixture(autouse=True)
def _personal_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "personal"))


@pytest.fixture(scope="module")
def filled(tmp_path_factory):
    """A corpus, and a cache with all that both families need for it. Tests change neither."""
    folder = tmp_path_factory.mktemp("filled")
    write_tone_corpus(folder / "corpus")
    for number, recipe in enumerate([tone_recipe, tone_chain_recipe]):
        assert main(recipe(folder, *UP_TO_LANG, exp=f"run{number}")) == 0
    return folder


@pytest.fixture
def cache(filled, tmp_path):
    return shutil.copytree(filled / "cache", tmp_path / "cache")


@pytest.fixture
def run(asr_command, filled, tmp_path):
    """Runs a recipe on the shared corpus with this test's cache, and gives the exit status and standard error."""

    def run(*overrides, recipe=tone_chain_recipe, exp="run"):
        return asr_command(*recipe(tmp_path, f"corpus.root={filled / 'corpus'}", *overrides, exp=exp))[::2]

    return run


@pytest.fixture
def hashed(monkeypatch):
    """The files of corpora that have been read for their checksums."""
    files, sha256 = [], cache_digests.file_sha256
    monkeypatch.setattr(cache_digests, "file_sha256", lambda file: files.append(file) or sha256(file))
    return files


def entries(cache, stage="*"):
    return sorted(path.parent for path in cache.glob(f"{stage}/*/done.json"))


def files_of(entry):
    return sorted(path for path in entry.rglob("*") if path.is_file() and path.name != "done.json")


def results(cache):
    """The content of each file that is made from a corpus's content alone."""
    made = (entry for stage in ("features", "lang", "graph") for entry in entries(cache, stage))
    return {path.relative_to(cache): path.read_bytes() for entry in made for path in files_of(entry)}


def before(monkeypatch, owner, name, action):
    """Do `action` whenever the function `name` is about to be called."""
    function = getattr(owner, name)

    def patched(*arguments):
        action()
        return function(*arguments)

    monkeypatch.setattr(owner, name, patched)


def reverse_audio(path):
    """Edit a recording, and leave its size and its time of modification as they were."""
    status = path.stat()
    samples, sample_rate = soundfile.read(path, dtype="int16")
    soundfile.write(path, samples[::-1], sample_rate)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


# Damage


def test_any_damage_to_any_file_of_an_entry_is_noticed(cache):
    assert {entry.parent.name for entry in entries(cache)} == {"prepare", "features", "lang", "graph"}
    for entry in entries(cache):
        for path in *files_of(entry), entry / "done.json":
            for kind in DAMAGES:
                with damaged(path, kind):
                    assert find_entry(cache, entry.parent.name, entry.name) is None, (path, kind)
        assert find_entry(cache, entry.parent.name, entry.name) == entry


@pytest.mark.parametrize("kind", ["zeroed", pytest.param("cut short", marks=pytest.mark.slow)])
def test_damaged_entries_are_named_and_made_again(run, cache, filled, kind):
    names = "rows.npy", "frames.f32", "tokens.txt", "graphs.npz", "HCLG.fst"
    victims = [next(cache.rglob(name)) for name in names]
    for path in victims:
        damage(path, kind)
    calls = [run(*UP_TO_LANG), run(*UP_TO_LANG, recipe=tone_recipe, exp="transducer")]
    assert [status for status, _ in calls] == [0, 0]
    for path in victims:
        assert sum(err.count(f"{path} is damaged") for _, err in calls) == 1
    assert results(cache) == results(filled / "cache")


@pytest.mark.slow
def test_a_later_stage_refuses_a_damaged_entry(run, cache):
    for path in cache.rglob("frames.f32"):
        damage(path, "cut short")
    status, err = run("--stage", "train")
    assert status == 2 and re.search(r"frames.f32 is damaged.* Run with --stage features", err)


@pytest.mark.slow
def test_features_too_large_to_be_read_whole_are_checked_as_they_are_used(run, filled, tmp_path, monkeypatch):
    monkeypatch.setattr("asr.integrity._SAMPLED_BLOCKS", 2)
    monkeypatch.setattr("asr.integrity._BLOCK_BYTES", 16)
    assert run(*UP_TO_LANG, recipe=tone_recipe)[0] == 0
    whole = results(tmp_path / "cache")
    frames = max((tmp_path / "cache").rglob("frames.f32"), key=os.path.getsize)
    with frames.open("r+b") as file:
        file.seek(1000)
        file.write(bytes(4))
    status, err = run("kernels=torch", recipe=tone_recipe)
    assert status == 2 and f"{frames} is damaged, at the features of 'an0-" in err and "--stage features" in err
    assert run(*UP_TO_LANG, recipe=tone_recipe)[0] == 0 and results(tmp_path / "cache") == whole


@pytest.mark.parametrize("kind", DAMAGES)
def test_features_that_are_damaged_while_they_are_in_use_are_refused(cache, kind):
    entry = entries(cache, "features")[0]
    bins = json.loads((entry / "done.json").read_text())["inputs"]["features"]["num_mel_bins"]
    store = FeatureStore(entry, bins)
    assert all(len(store[index]) for index in range(len(store)))
    damage(entry / "frames.f32", kind)
    with pytest.raises(UserError, match=r"frames\.f32 is (damaged|cut short|missing)"):
        [store[index] for index in range(len(store))]


# Inputs that change under a run


@pytest.mark.parametrize(
    ("owner", "name", "message"),
    [(prepare, "_prepare", "changed while this run was reading it"), (features, "run", "has changed since this run")],
    ids=["during stage 1", "between stages 1 and 2"],
)
def test_audio_that_is_edited_and_then_restored_leaves_nothing_wrong(
    asr_command, filled, tmp_path, monkeypatch, owner, name, message
):
    audio = shutil.copytree(filled / "corpus", tmp_path / "corpus") / "wav/test/an1-z-b.wav"
    with monkeypatch.context() as patch:
        before(patch, owner, name, lambda: reverse_audio(audio))
        status, _, err = asr_command(*tone_recipe(tmp_path, *UP_TO_LANG))
    assert status == 2 and str(audio) in err and message in err
    reverse_audio(audio)
    assert asr_command(*tone_recipe(tmp_path, *UP_TO_LANG))[0] == 0
    assert results(tmp_path / "cache").items() <= results(filled / "cache").items()


@pytest.mark.slow
def test_audio_that_is_restored_in_time_is_accepted(asr_command, filled, tmp_path, monkeypatch):
    audio = shutil.copytree(filled / "corpus", tmp_path / "corpus") / "wav/test/an1-z-b.wav"
    before(monkeypatch, features, "run", lambda: [reverse_audio(audio) for _ in range(2)])
    assert asr_command(*tone_recipe(tmp_path, *UP_TO_LANG))[0] == 0
    assert results(tmp_path / "cache").items() <= results(filled / "cache").items()


@pytest.mark.slow
def test_training_from_audio_refuses_an_edited_recording(asr_command, filled, tmp_path, monkeypatch):
    corpus = shutil.copytree(filled / "corpus", tmp_path / "corpus")
    before(monkeypatch, train, "run", lambda: [reverse_audio(path) for path in corpus.glob("wav/train/*")])
    status, _, err = asr_command(*tone_recipe(tmp_path, "features.train_from=audio", "kernels=torch"))
    assert status == 2 and ".wav (utterance 'an" in err and "has changed since this run checked the corpus" in err


@pytest.mark.parametrize(
    ("key", "builder", "content"),
    [
        ("lang.lexicon", chain_lang, "ONE W AH N\nTWO T UW\nGO G OW\n"),
        ("lm.text", chain_graph.CachedGraph, "1 GO TWO\n"),
    ],
)
@pytest.mark.slow
def test_nothing_is_cached_from_a_text_that_changes_as_it_is_read(run, cache, monkeypatch, key, builder, content):
    path = cache.with_name("text")
    path.write_text(content)
    complete = entries(cache)
    before(
        monkeypatch, builder, "_build", lambda: path.write_text(content.replace("W\n", "W W\n").replace("1 GO", "1"))
    )
    status, err = run(*UP_TO_LANG, f"{key}={path}")
    assert status == 2 and f"{path} changed while this run was reading it" in err and entries(cache) == complete


# A full disk


@pytest.mark.slow
def test_a_disk_that_fills_while_a_graph_is_built(run, cache, filled, monkeypatch):
    (entry,) = entries(cache, "graph")
    sizes = {path.name: path.stat().st_size for path in files_of(entry)}
    shutil.rmtree(entry)
    for name, step, room in [
        ("words.txt", "build", 0),
        ("lm.arpa", "build", sizes["words.txt"]),
        ("G.fst", "_grammar_fst", 100),
        ("HCLG.fst", "build", sizes["HCLG.fst"] - 1),
    ]:
        with monkeypatch.context() as patch:
            patch.setattr(hclg, step, room_for(room)(getattr(hclg, step)))
            status, err = run(*UP_TO_LANG)
        assert status == 1 and f"the disk has no room for {entry / name} " in err.splitlines()[-1]
        assert entry not in entries(cache) and not list(entry.glob(".*"))
    assert run(*UP_TO_LANG)[0] == 0 and results(cache) == results(filled / "cache")


@pytest.mark.parametrize(
    ("function", "name"),
    [
        ("write_manifest", "cuts_train.jsonl.gz"),
        ("write_table", "rows.npy"),
        ("write_features", "frames.f32"),
    ],
)
@pytest.mark.slow
def test_a_disk_that_fills_in_an_earlier_stage(run, monkeypatch, function, name):
    module = features if function == "write_features" else prepare
    monkeypatch.setattr(module, function, room_for(200)(getattr(module, function)))
    status, err = run(*UP_TO_LANG)
    assert status == 1 and re.search(rf"the disk has no room for \S+/{name} ", err.splitlines()[-1])


# A read-only cache


def test_a_complete_cache_works_when_it_is_read_only(run, cache, tmp_path):
    with read_only(cache):
        status, err = run("train.max_steps=1", "kernels=torch", recipe=tone_recipe)
        assert status == 0 and (tmp_path / "run/results.json").exists(), err
        assert run(*UP_TO_LANG, exp="chain")[0] == 0


@pytest.mark.slow
def test_a_read_only_cache_says_what_it_lacks(run, cache):
    with read_only(cache):
        status, err = run(*UP_TO_LANG, "features.num_mel_bins=23")
    assert status == 2 and re.search(r"features/\w+ has yet to be made, but cache_dir=\S+ is read-only", err)
    damage(graph := next(cache.rglob("HCLG.fst")), "zeroed")
    with read_only(cache):
        status, err = run(*UP_TO_LANG)
    assert status == 2 and re.search(rf"{graph} is damaged.*, but cache_dir=\S+ is read-only", err)


@pytest.fixture
def downloading(asr_command, filled, tmp_path, monkeypatch):
    """Runs stages 0 and 1 on a corpus that is fetched as an archive."""
    with tarfile.open(archive := tmp_path / "an4.tar", "w") as tar:
        tar.add(filled / "corpus", "an4")
    monkeypatch.setattr("asr.stages.download.fetch", lambda _, target: shutil.copy(archive, target))
    words = tone_recipe(tmp_path, "corpus.root=null", "corpus.content_sha256=null", "--stop-stage", "prepare")
    return lambda: asr_command(*words)[::2]


@pytest.mark.slow
def test_a_download_is_read_only_where_it_has_changed(downloading, hashed, tmp_path):
    assert downloading()[0] == 0 and hashed
    hashed.clear()
    assert downloading()[0] == 0 and not hashed
    audio = next((tmp_path / "cache").rglob("*.wav"))
    whole = audio.read_bytes()
    reverse_audio(audio)
    status, err = downloading()
    assert status == 0 and f"{audio} is damaged" in err and audio.read_bytes() == whole


@pytest.mark.slow
def test_a_read_only_download_is_not_hashed_on_every_run(downloading, hashed, tmp_path):
    assert downloading()[0] == 0
    with read_only(tmp_path / "cache"):
        assert downloading()[0] == 0
        hashed.clear()
        assert downloading()[0] == 0 and not hashed


# Own data


@pytest.fixture
def own(asr_command, tmp_path, monkeypatch):
    """Runs stages 0 to 3 on a folder of recordings, of which one has to be decoded into the cache."""
    _, first, *_ = write_folder(tmp_path / "data", each=2)[0]
    soundfile.write(first, soundfile.read(first)[0], 16000, "GSM610")  # a codec that cannot seek
    monkeypatch.chdir(tmp_path)

    def run(data="data", *overrides, exp="run"):
        words = command(tmp_path, "rnnt", f"corpus.train={data}", *overrides, *TINY, *UP_TO_LANG, exp=exp)
        return asr_command(*words)[::2]

    return run


@pytest.mark.slow
def test_a_corpus_is_the_same_wherever_it_lies_and_however_it_is_typed(own, tmp_path):
    assert own()[0] == 0
    made = entries(tmp_path / "cache")
    Path("link").symlink_to("data")
    with read_only(tmp_path / "cache"):
        for number, spelling in enumerate(["data/", f"{tmp_path}/data/s0/..", "./link/"]):
            status, err = own(spelling, exp=f"run{number}")
            assert status == 0, err
    Path("data").rename("moved")
    assert own("moved/", exp="other")[0] == 0
    new = set(entries(tmp_path / "cache")) - set(made)
    assert [entry.parent.name for entry in new] == ["prepare"]  # whose manifests hold the new paths


@pytest.mark.slow
def test_a_corpus_may_share_its_folder_with_the_cache(own):
    assert own("data", "cache_dir=data")[0] == 0
    status, err = own("data", "cache_dir=data")
    assert status == 0 and "reusing data/prepare" in err and "wrote data" not in err


@pytest.mark.slow
def test_a_damaged_decoded_copy_is_decoded_again(own, tmp_path):
    assert own()[0] == 0
    made = entries(tmp_path / "cache")
    (copy,) = (tmp_path / "cache/audio/decoded").iterdir()
    whole = copy.read_bytes()
    damage(copy, "one bit changed")
    assert own()[0] == 0 and copy.read_bytes() == whole and entries(tmp_path / "cache") == made


@pytest.mark.slow
def test_a_full_disk_is_not_taken_for_a_faulty_recording(own, monkeypatch):
    monkeypatch.setattr(probe_store, "probe_file", room_for(500)(probe_store.probe_file))
    status, err = own()
    assert status == 1 and re.search(r"the disk has no room for \S+/audio/decoded/", err)
