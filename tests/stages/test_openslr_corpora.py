import functools
import hashlib
import shutil
import tarfile
import threading
from http.server import HTTPServer, SimpleHTTPRequestHandler

import numpy as np
import pytest
import soundfile
from lhotse import CutSet
from support import shared

SPEAKERS = {"train-clean-5": [19, 26, 32, 40], "dev-clean": [84], "test-clean": [61], "test-other": [533]}
AISHELL = {"train": ["S0002", "S0003"], "dev": ["S0724"], "test": ["S0764"]}


def write_clip(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, np.zeros(1600), 16000)


def pack(archive, base, *members):
    archive.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(archive, "w:gz") as tar:
        for member in members:
            tar.add(base / member, member)
    return hashlib.md5(archive.read_bytes()).hexdigest()


def listing(folder):
    return {path: path.stat().st_mtime_ns for path in folder.rglob("*")}


@pytest.fixture
def libri(tmp_path):
    for part, speakers in SPEAKERS.items():
        for speaker in speakers:
            chapter, names = tmp_path / f"disk/LibriSpeech/{part}/{speaker}/7", [f"{speaker}-7-000{n}" for n in "01"]
            for name in names:
                write_clip(chapter / f"{name}.flac")
            (chapter / f"{speaker}-7.trans.txt").write_text("".join(f"{name} IT'S  {speaker}\n" for name in names))
    (tmp_path / "disk/LibriSpeech/README.TXT").write_text("in every archive")
    return tmp_path / "disk/LibriSpeech"


@pytest.fixture
def aishell(tmp_path):
    """As it is distributed: each speaker packed, and a third recording of each without a transcript."""
    root, lines = tmp_path / "disk", []
    for part, speakers in AISHELL.items():
        for speaker in speakers:
            for number in "123":
                write_clip(tmp_path / f"loose/{part}/{speaker}/BAC009{speaker}W012{number}.wav")
            lines += [f"BAC009{speaker}W012{number}   甚至  出现 \n" for number in "12"]
            pack(root / f"data_aishell/wav/{speaker}.tar.gz", tmp_path / "loose", f"{part}/{speaker}")
    for name, text in [
        ("data_aishell/transcript/aishell_transcript_v0.8.txt", "".join(lines)),
        ("resource_aishell/lexicon.txt", "甚至 sh en4 zh ix4\n出现 ch u1 x ian4\n"),
    ]:
        (root / name).parent.mkdir()
        (root / name).write_text(text, encoding="utf-8")
    return root


@pytest.fixture
def prepare(asr_command, tmp_path):
    """Gives the exit status, the messages, and the prepared folder."""

    def run(corpus, *overrides):
        shutil.rmtree(tmp_path / "run", ignore_errors=True)
        places = f"cache_dir={tmp_path / 'cache'}", f"exp_dir={tmp_path / 'run'}"
        status, _, err = asr_command("run", "demo", "--stop-stage", "1", f"corpus={corpus}", *places, *overrides)
        return status, err, next((each for each in tmp_path.glob("cache/prepare/*/") if f"{each}\n" in err), None)

    return run


@pytest.fixture
def openslr(tmp_path, monkeypatch):
    """A local server of tmp_path/site. Gives the override that names it, and the paths that were asked for."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    asked = []

    class Handler(SimpleHTTPRequestHandler):
        def log_message(self, *_):
            asked.append(self.path)

    with HTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=tmp_path / "site")) as httpd:
        threading.Thread(target=httpd.serve_forever, args=[0.01], daemon=True).start()
        yield f"corpus.url=http://127.0.0.1:{httpd.server_port}/", asked
        httpd.shutdown()


def said(folder, name):
    cuts = CutSet.from_file(folder / f"cuts_{name}.jsonl.gz")
    assert all(cut.load_audio().shape == (1, 1600) for cut in cuts)
    return {cut.id: (cut.supervisions[0].speaker, cut.supervisions[0].text) for cut in cuts}


def test_librispeech_reads_only_the_folders_asked_for(prepare, libri):
    (libri / "test-other/533/7/533-7-0000.flac").write_text("damaged")
    for root in libri, libri.parent:
        sets = "corpus.train=train-clean-5/19+dev-clean", "corpus.dev=train-clean-5/26"
        _, _, folder = prepare("librispeech", f"corpus.root={root}", *sets)
        assert said(folder, "train") == {f"{s}-7-000{n}": (s, f"IT'S {s}") for s in ("19", "84") for n in "01"}
        assert list(said(folder, "dev")) == ["26-7-0000", "26-7-0001"]
    assert len(list(folder.parent.glob("*/"))) == 1


def test_empty_transcripts_and_flac_without_a_length_are_named(prepare, libri):
    (libri / "test-clean/61/7/61-7.trans.txt").write_text("61-7-0000\n61-7-0001 A\n")
    assert (
        "1 transcripts are empty, and are taken for silence: 61-7-0000"
        in prepare("mini_librispeech", f"corpus.root={libri}")[1]
    )
    flac = libri / "test-clean/61/7/61-7-0001.flac"
    flac.write_bytes(flac.read_bytes()[:22] + bytes(4) + flac.read_bytes()[26:])
    status, err, _ = prepare("mini_librispeech", f"corpus.root={libri}")
    assert status == 2 and "61-7-0001.flac (its header gives no length" in err


def test_mini_librispeech_holds_out_speakers_and_says_so(prepare, libri):
    _, err, folder = prepare("mini_librispeech", f"corpus.root={libri}", "corpus.dev_speakers=2")
    assert "dev is the speakers 26, 40, held out of train-clean-5; test is test-clean" in err
    assert {speaker for speaker, _ in said(folder, "train").values()} == {"19", "32"}
    assert len(said(prepare("mini_librispeech", f"corpus.root={libri}", "corpus.dev=dev-clean")[2], "train")) == 8


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "removed", "message"),
    [
        ("librispeech", "", "has no train-clean-100, train-clean-360, train-other-500. It has: dev-clean"),
        ("librispeech corpus.train=dev-clean corpus.test=x", "", "choose with corpus.test=FOLDER"),
        ("librispeech corpus.train=a++b", "", "corpus.train=a++b is not allowed"),
        ("librispeech corpus.train=dev-clean+dev-clean", "", "each named once"),
        ("mini_librispeech corpus.train=held-out", "", "only dev can be held-out"),
        ("librispeech corpus.train=dev-clean+dev-clean/84", "", "these ids are repeated"),
        ("mini_librispeech corpus.dev_speakers=4", "", "leaves none of the 4 speakers"),
        ("mini_librispeech", "test-clean/61/7/61-7-0001.flac", "no audio beside it for 1 line(s): 61-7-0001"),
        ("mini_librispeech", "test-clean/61/7/61-7.trans.txt", "61-7-0001.flac has a line"),
        ("aishell", "", "has no data_aishell/transcript"),
    ],
)
def test_what_is_absent_is_named(prepare, libri, arguments, removed, message):
    if removed:
        (libri / removed).unlink()
    status, err, _ = prepare(*arguments.split(), f"corpus.root={libri}")
    assert status == 2 and message in err, err


def test_only_the_archives_needed_are_fetched_once_and_checked(prepare, libri, openslr, tmp_path, monkeypatch):
    url, asked = openslr
    published = {}
    for part in SPEAKERS:
        number, members = 31 if part == "train-clean-5" else 12, [f"LibriSpeech/{part}", "LibriSpeech/README.TXT"]
        published[part] = number, pack(tmp_path / f"site/{number}/{part}.tar.gz", libri.parent, *members)
    monkeypatch.setattr("asr.local.librispeech._PUBLISHED", published | {"dev-clean": (12, "0" * 32)})
    shutil.rmtree(libri)
    assert list(said(prepare("mini_librispeech", url)[2], "test")) == ["61-7-0000", "61-7-0001"]
    assert len(said(prepare("mini_librispeech", url, "corpus.test=test-clean+test-other")[2], "test")) == 4
    assert asked == ["/31/train-clean-5.tar.gz", "/12/test-clean.tar.gz", "/12/test-other.tar.gz"]
    status, err, _ = prepare("mini_librispeech", url, "corpus.dev=dev-clean")
    assert status == 2 and "but the published MD5 is 000" in err and not list(tmp_path.rglob("archive.part"))
    assert "Did you mean 'test-other'" in prepare("mini_librispeech", url, "corpus.test=test-othr")[1]


def test_aishell_is_read_packed_or_not_and_left_untouched(prepare, aishell, tmp_path):
    wav, found = aishell / "data_aishell/wav", []
    for root, unpacked in (aishell, ""), (aishell / "data_aishell", "train/S0002"), (aishell, "."):
        if unpacked:
            shutil.copytree(tmp_path / "loose" / unpacked, wav / unpacked, dirs_exist_ok=True)
        before = listing(aishell)
        status, err, folder = prepare("aishell", f"corpus.root={root}")
        assert status == 0 and "warning: 4 recordings have no transcript" in err and listing(aishell) == before
        assert (folder / "left_out_1.txt").read_text().split()[0] == "BAC009S0002W0123"
        assert (folder / "lexicon.txt").read_text(encoding="utf-8").startswith("甚至 sh en4")
        found.append(said(folder, "train"))
    expected = {f"BAC009{s}W012{n}": (s, "甚至 出现") for s in AISHELL["train"] for n in "12"}
    assert found == [expected] * 3


def test_aishell_names_a_damaged_or_absent_speaker(prepare, aishell):
    archive = aishell / "data_aishell/wav/S0003.tar.gz"
    archive.write_bytes(archive.read_bytes()[:200])
    status, err, _ = prepare("aishell", f"corpus.root={aishell}")
    assert status == 2 and f"{archive}: it is not a whole tar archive" in err
    archive.unlink()
    shutil.rmtree(aishell / "resource_aishell")
    _, err, folder = prepare("aishell", f"corpus.root={aishell}")
    assert "2 lines of aishell_transcript_v0.8.txt have no audio" in err and not (folder / "lexicon.txt").exists()


def test_aishell_is_downloaded_with_its_lexicon(prepare, aishell, openslr, tmp_path, monkeypatch):
    names = "data_aishell", "resource_aishell"
    published = {f"33/{name}.tgz": pack(tmp_path / f"site/33/{name}.tgz", aishell, name) for name in names}
    monkeypatch.setattr("asr.local.aishell._PUBLISHED", published)
    shutil.rmtree(aishell)
    _, _, folder = prepare("aishell", openslr[0])
    assert len(said(folder, "train")) == 4 and (folder / "lexicon.txt").exists()


def test_the_real_aishell_sample(prepare):
    assert "train: 661 utterances, 2 speakers" in prepare("aishell", f"corpus.root={shared('data/aishell')}")[1]
