"""`asr import` on the files that users bring, and the run that it makes."""

import errno
import json
import shutil
import sys
import threading
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import pytest
import soundfile
import torch
from parakeet_support import TOKENS, make_parakeet
from tone_support import tones

from asr.runs import RunFolder
from asr.text.pretrained_units import PretrainedUnits
from asr.text.units import BLANK, UNKNOWN

hub_constants = pytest.importorskip("huggingface_hub.constants")
safetensors = pytest.importorskip("safetensors.torch")
tokenizers = pytest.importorskip("tokenizers")

COMMIT = "0123456789" * 4


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    return make_parakeet(tmp_path_factory.mktemp("models") / "tiny", layers=1, blank_bias=0)


@pytest.fixture
def source(original, tmp_path):
    return shutil.copytree(original, tmp_path / "tiny")


@pytest.fixture
def run(tmp_path):
    return RunFolder(tmp_path / "run")


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """An empty cache, and in place of the Hub a server that knows no model."""

    class KnowsNoModel(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(HTTPStatus.NOT_FOUND)
            self.send_header("X-Error-Code", "RepoNotFound")
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), KnowsNoModel) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        monkeypatch.setattr(hub_constants, "ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setattr(hub_constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(hub_constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(hub_constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        yield tmp_path / "hub"
        server.shutdown()


def edit_json(name, change):
    def edit(folder):
        content = json.loads((folder / name).read_text())
        change(content)
        (folder / name).write_text(json.dumps(content))

    return edit


def edit_config(**values):
    return edit_json("config.json", lambda config: config.update(values))


def edit_weight(name, change):
    def edit(folder):
        weights = safetensors.load((folder / "model.safetensors").read_bytes())
        safetensors.save_file(weights | {name: change(weights[name])}, folder / "model.safetensors")

    return edit


def keep_only_a_nemo_file(folder):
    (folder / "config.json").rename(folder / "model.nemo")


def test_the_run_keeps_the_name_and_the_licence_and_transcribes_alone(asr_command, source, run, tmp_path, monkeypatch):
    status, out, _ = asr_command("import", source, run.path)
    assert status == 0 and "cc-by-4.0" in out
    assert run.origin() == dict(source="tiny", revision=None, architecture="ParakeetForTDT", licence="cc-by-4.0")
    assert run.model.stat().st_size < 1.8 * (source / "model.safetensors").stat().st_size
    shutil.rmtree(source)
    monkeypatch.setitem(sys.modules, "tokenizers", None)
    soundfile.write(tmp_path / "a.wav", tones(["GO", "TWO", "ONE"], [0.3] * 4)[0], 16000)
    status, out, err = asr_command("transcribe", run.path, tmp_path / "a.wav")
    assert status == 0 and len(out.split()) > 1, err


def test_the_units_split_text_as_the_source_does(asr_command, source, run):
    asr_command("import", source, run.path)
    units = PretrainedUnits.load(run.lang)
    assert units.symbols == ["<blk>", *TOKENS[:-1]]
    text = "The one's  the stone, then?"
    expected = tokenizers.Tokenizer.from_file(str(source / "tokenizer.json")).encode(" ".join(text.split())).tokens
    assert [units.symbols[token] for token in units.encode(text)] == expected
    assert units.decode(units.encode(text)) == text.split()
    for foreign in "é", "<blank>":
        assert UNKNOWN in units.encode(foreign) and BLANK not in units.encode(foreign)


def test_digits_stay_in_their_words_though_parakeet_lists_them_as_added_tokens():
    symbols = ["<blk>", "<unk>", *"▁ins19"]
    vocabulary = {symbol: number for number, symbol in enumerate(symbols[1:])}
    theirs = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], unk_token="<unk>"))
    theirs.normalizer = tokenizers.normalizers.Strip(left=False)
    theirs.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    theirs.add_special_tokens(["<unk>"])
    theirs.add_tokens(["1", "9"])
    units = PretrainedUnits(symbols, theirs.to_str().encode())
    for text in "in 1999s", "9 in 1n9":
        assert units.decode(units.encode(text)) == text.split()
    assert units.encode("<unk>") == [UNKNOWN]


def test_shards_in_bfloat16_give_the_rounded_weights(asr_command, original, source, run, tmp_path):
    weights = safetensors.load((source / "model.safetensors").read_bytes())
    (source / "model.safetensors").unlink()
    files = {name: f"model-0000{1 + number % 2}-of-00002.safetensors" for number, name in enumerate(weights)}
    for file in set(files.values()):
        safetensors.save_file({name: weights[name].bfloat16() for name in files if files[name] == file}, source / file)
    (source / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    whole = RunFolder(tmp_path / "whole")
    assert asr_command("import", source, run.path)[0] == asr_command("import", original, whole.path)[0] == 0
    expected = {name: tensor.bfloat16().float() for name, tensor in whole.read_weights(whole.model).items()}
    torch.testing.assert_close(run.read_weights(run.model), expected, rtol=0, atol=0)


FAULTS = {
    "is a WhisperModel": edit_config(model_type="whisper", architectures=["WhisperModel"]),
    "hidden_act is 'tanh'": edit_config(hidden_act="tanh"),
    "vocab_size is '70'": edit_config(vocab_size="70"),
    "the vocab_size in config.json is 900": edit_config(vocab_size=900),
    "nothing for our predictor.stack": edit_config(num_decoder_layers=3),
    "no place for decoder.lstm": edit_config(num_decoder_layers=1),
    "joint.head.weight has the shape": edit_config(durations=[0, 1, 2]),
    "hop_length is 80": edit_json(
        "processor_config.json", lambda each: each["feature_extractor"].update(hop_length=80)
    ),
    "is quantised to torch.int8": edit_weight("joint.head.weight", torch.Tensor.char),
    "not finite": edit_weight("joint.head.bias", lambda bias: bias / 0),
    "git lfs pull": lambda folder: (folder / "model.safetensors").write_text("version 1\noid sha256:00\nsize 5\n"),
    "Only safetensors": lambda folder: (folder / "model.safetensors").rename(folder / "pytorch_model.bin"),
    "has no tokenizer.json": lambda folder: (folder / "tokenizer.json").unlink(),
    "is no tokenizer": lambda folder: (folder / "tokenizer.json").write_text("{}"),
    "is not valid JSON": lambda folder: (folder / "config.json").write_text("{"),
    "NeMo's own format": keep_only_a_nemo_file,
}


@pytest.mark.parametrize("cause", FAULTS)
def test_a_faulty_model_is_refused_with_the_cause_and_leaves_no_folder(asr_command, source, run, cause):
    FAULTS[cause](source)
    status, _, err = asr_command("import", source, run.path)
    assert status == 2 and cause in err
    assert not run.path.exists()


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ("parakeet.nemo", "NeMo's own format"),
        ("tiny/model.safetensors", "is a file"),
        ("./no/such/folder", "neither a folder nor the name"),
        ("someone/misspelt", "Check the spelling"),
    ],
)
def test_a_wrong_source_is_refused(asr_command, source, run, hub, monkeypatch, given, cause):
    monkeypatch.chdir(source.parent)
    status, _, err = asr_command("import", given, run.path)
    assert status == 2 and cause in err


def test_without_a_network_only_a_cached_model_is_imported(asr_command, original, run, hub, monkeypatch):
    monkeypatch.setattr(hub_constants, "HF_HUB_OFFLINE", True)
    status, _, err = asr_command("import", "someone/tiny", run.path)
    assert status == 2 and "cannot be downloaded" in err
    cached = hub / "models--someone--tiny"
    shutil.copytree(original, cached / "snapshots" / COMMIT)
    (cached / "refs").mkdir()
    (cached / "refs/main").write_text(COMMIT)
    assert asr_command("import", "someone/tiny", run.path)[0] == 0
    assert run.origin().items() >= {"source": "someone/tiny", "revision": COMMIT}.items()


def test_a_missing_package_is_named_with_its_extra(asr_command, original, run, monkeypatch):
    monkeypatch.setitem(sys.modules, "safetensors", None)
    status, _, err = asr_command("import", original, run.path)
    assert status == 2 and "safetensors" in err and "[pretrained]" in err


def test_only_an_empty_folder_or_the_remains_of_a_killed_import_are_written_to(asr_command, original, run, tmp_path):
    (run.path / ".unfinished/lang").mkdir(parents=True)
    assert asr_command("import", original, run.path)[0] == 0
    assert not (run.path / ".unfinished").exists()
    before = run.model.stat()
    for taken, cause in (
        (run.path, "already holds tiny"),
        (tmp_path, "no empty folder"),
        (run.config, "no empty folder"),
    ):
        status, _, err = asr_command("import", original, taken)
        assert status == 2 and cause in err
    assert run.model.stat().st_mtime_ns == before.st_mtime_ns


def fill_the_disk(*arguments):
    raise OSError(errno.ENOSPC, "No space left on device")


@pytest.mark.parametrize(
    ("function", "stand_in"),
    [("shutil.disk_usage", lambda path: SimpleNamespace(free=100)), ("torch.save", fill_the_disk)],
)
def test_a_full_disk_leaves_no_folder(asr_command, original, run, monkeypatch, function, stand_in):
    monkeypatch.setattr(function, stand_in)
    status, _, err = asr_command("import", original, run.path)
    assert status == 1 and "the disk has no room" in err
    assert not run.path.exists()


def test_commands_that_need_a_corpus_say_what_to_do(asr_command, original, run):
    asr_command("import", original, run.path)
    config = run.config.read_text()
    for recipe in [], ["demo"]:
        status, _, err = asr_command("run", *recipe, f"exp_dir={run.path}", f"cache_dir={run.path}/cache")
        assert status == 2 and f"train.init_from={run.path}" in err
    status, _, err = asr_command("eval", run.path, "corpus.test")
    assert status == 2 and "an imported model has no corpus" in err
    assert run.config.read_text() == config
