import functools
import gzip
import hashlib
import json
import math
import shutil
import threading
from collections import Counter
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest
from simulated_gpu.small_corpora import write_librispeech
from support import tone_chain_recipe, tone_recipe, write_tone_corpus

from asr.compose import compose
from asr.errors import UserError
from asr.recognizer import Recognizer
from asr.runs.named_files import named_file
from asr.scoring import read_transcripts
from asr.text.arpa import read_arpa
from asr.text.ngrams import NgramModel
from asr.text.sentences import normaliser_like, read_sentences

TEXT = "Go, one!\nOne two; go now.\n\nNow go <s> two\nNo, now: two one\n"
EVEN = "\\data\\\nngram 1=5\n\\1-grams:\n-99 <s>\n-0.6 </s>\n-0.6 GO\n-0.6 ONE\n-0.6 TWO\n\\end\\\n"
ONLY_GO = EVEN.replace("-0.6 ONE\n-0.6 TWO", "-90 ONE\n-90 TWO")
WITH_BIGRAM = EVEN.replace("1=5", "1=5\nngram 2=1").replace("\\end", "\\2-grams:\n-0.3 GO ONE\n\\end")


@pytest.fixture
def run(asr_command, tmp_path):
    write_tone_corpus(tmp_path / "corpus")
    (tmp_path / "text.gz").write_bytes(gzip.compress(TEXT.encode("utf-8-sig")))

    def call(*overrides, recipe=tone_chain_recipe, **options):
        status, out, err = asr_command(*recipe(tmp_path, *overrides, **options))
        assert status == 0, err
        return out + err

    return call


@pytest.fixture
def served(tmp_path, monkeypatch):
    """A folder, the address at which a local server offers it, and the paths that it has been asked for."""
    (folder := tmp_path / "served").mkdir()
    asked = []

    class Handler(SimpleHTTPRequestHandler):
        def log_request(self, *_):
            asked.append(self.path)

    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with HTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield folder, f"http://127.0.0.1:{server.server_port}", asked
        server.shutdown()


def test_plain_text_gives_one_model_for_every_family_and_a_pruned_one_for_the_graph(run, tmp_path):
    lm = f"lm.corpus={tmp_path / 'text.gz'}", "lm.order=4", "--stop-stage=lang"
    said = run(*lm, "lang.lexicon=letters", "lm.graph_ngrams=5")
    said_on_reuse = run(*lm, "lang.lexicon=letters", "lm.graph_ngrams=5", exp="other")
    assert all(
        "leaves out 1 words of lm.corpus, as rarer than lm.min_count=3" in each for each in (said, said_on_reuse)
    )
    [graph] = tmp_path.glob("cache/graph/*/lm.arpa")
    pruned = read_arpa(graph)
    assert pruned.words == ["GO", "NOW", "ONE", "TWO"] and 0 < sum(pruned.sizes[1:]) <= 5  # NO is too rare
    files = sorted(tmp_path.glob("cache/lm/*/model.ngrams"), key=lambda path: path.stat().st_size)
    whole = NgramModel.load(files[-1])
    assert whole.words == ["<unk>", "GO", "NO", "NOW", "ONE", "TWO"] and whole.order == 4
    assert "the 4-gram of" in run(*lm, "decode=beam", recipe=tone_recipe, exp="transducer")
    assert set(tmp_path.glob("cache/lm/*/model.ngrams")) == set(files)


@pytest.mark.slow
def test_lattices_are_kept_and_rescored_by_the_stage_by_eval_and_in_transcribing(run, asr_command, tmp_path):
    settings = "train.epochs=25", "optim.lr=0.01", "augment=none", "decode.graph_beam=200", "decode.lattice_beam=200"
    for name, text in ("even", EVEN), ("go", ONLY_GO):
        (tmp_path / name).write_text(text)
    folder = tmp_path / "run"

    def words(path):
        return {word for each in read_transcripts(path).values() for word in each}

    run(*settings, f"lm.arpa={tmp_path / 'even'}")
    plain = json.loads((folder / "results.json").read_text())["test"]
    assert "first_pass" not in plain and words(folder / plain["hyp"]) == {"GO", "TWO"}

    status, out, err = asr_command("eval", folder, "test", f"lm.rescore_arpa={tmp_path / 'go'}")
    assert status == 0 and "using the lattices" in err and "test, before rescoring" in out
    [evaluated] = folder.glob("eval/*/decode/test/hyp.txt")
    assert words(evaluated) <= {"GO"}

    (tmp_path / "bigram").write_text(WITH_BIGRAM)
    status, out, err = asr_command("eval", folder, "test", f"lm.arpa={tmp_path / 'bigram'}", "lm.graph_ngrams=0")
    assert status == 0 and "test, before rescoring" in out, err
    status, _, err = asr_command("eval", folder, "test", "lm.graph_ngrams=0")
    assert status == 2 and "lm.graph_ngrams needs lm.arpa" in err

    said = run(*settings, f"lm.arpa={tmp_path / 'even'}", f"lm.rescore_arpa={tmp_path / 'go'}", "--stage=decode")
    assert said.count("using the lattices") == 2 and "before rescoring, with the graph's own LM" in said
    rescored = json.loads((folder / "results.json").read_text())["test"]
    assert rescored["first_pass"]["wer_counts"] == plain["wer_counts"] and words(folder / rescored["hyp"]) <= {"GO"}

    shutil.rmtree(tmp_path / "cache")
    (tmp_path / "go").unlink()
    name = next(
        name for name, each in read_transcripts(folder / rescored["first_pass"]["hyp"]).items() if "TWO" in each
    )
    [audio] = tmp_path.glob(f"corpus/**/{name}.wav")
    assert Recognizer(folder).transcribe(audio).text.split() == read_transcripts(folder / rescored["hyp"])[name]
    assert "TWO" in Recognizer(folder, ["lm.rescore_arpa=null"]).transcribe(audio).text
    kept = folder / "lang/rescoring/model.ngrams"
    kept.write_bytes(kept.read_bytes()[:-1] + b"\x7f")
    with pytest.raises(UserError, match="no whole copy of the n-gram for rescoring"):
        Recognizer(folder)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "more"),
    [
        (tone_chain_recipe, "lm.graph_ngrams=3"),
        (tone_chain_recipe, "lm.graph_ngrams=3 decode.consensus=true decode.graph_beam=40 decode.lattice_beam=20"),
        (tone_recipe, "decode=beam"),
    ],
)
def test_a_run_with_a_corpus_transcribes_as_it_decoded_without_the_text_or_the_cache(run, tmp_path, recipe, more):
    run(f"lm.corpus={tmp_path / 'text.gz'}", *more.split(), recipe=recipe)
    assert (tmp_path / "run/decode/test/first_pass").exists() == (recipe is tone_chain_recipe)
    shutil.rmtree(tmp_path / "cache")
    (tmp_path / "text.gz").unlink()
    recognizer = Recognizer(tmp_path / "run")
    for name, words in read_transcripts(tmp_path / "run/decode/test/hyp.txt").items():
        assert recognizer.transcribe(next(tmp_path.glob(f"corpus/**/{name}.wav"))).text.split() == words


def test_the_download_stage_fetches_the_lexicon_and_the_language_models_once(run, served, tmp_path):
    folder, address, asked = served
    (folder / "small.arpa.gz").write_bytes(packed := gzip.compress(EVEN.encode()))
    (folder / "large.arpa").write_text(ONLY_GO)
    small = f"lm.arpa={address}/small.arpa.gz#md5={hashlib.md5(packed).hexdigest()}"
    (folder / "lexicon").write_text("ONE  W AH1 N\nONE\tHH W AH1 N\nGO  G OW1\nTWO  T UW1\n")
    lexicon = f"lang.lexicon={address}/lexicon"
    said = run(lexicon, small, f"lm.rescore_arpa={address}/large.arpa", "--stop-stage=download")
    assert asked == ["/lexicon", "/small.arpa.gz", "/large.arpa"] and "large.arpa is not checked" in said
    assert "has 3 words" in run(lexicon, small.replace("/small", "/mirror/small"), "--stop-stage=lang")
    assert len(asked) == 3


def unigram(counts):
    lines = [f"{math.log10(count / counts.total()):.3f} {word}\n" for word, count in counts.items()]
    return f"\\data\\\nngram 1={len(lines) + 1}\n\\1-grams:\n-99 <s>\n{''.join(lines)}\\end\\\n"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "keys"), [("chain", ["lang.lexicon", "lm.arpa", "lm.rescore_arpa"]), ("conformer", ["lm.arpa"])]
)
def test_a_mini_librispeech_recipe_goes_from_downloads_to_a_wer(asr_command, served, tmp_path, recipe, keys):
    folder, address, asked = served
    corpus = write_librispeech(tmp_path / "corpus")
    (tmp_path / "corpus/dev-clean").rename(tmp_path / "corpus/dev-clean-2")

    def words_of(part):
        files = tmp_path.glob(f"corpus/{part}/*/*/*.trans.txt")
        return [word for file in files for words in read_transcripts(file).values() for word in words]

    counts = Counter(words_of("*"))
    lexicon = "".join(f"{word}  {' '.join(letter + '1' for letter in word if letter.isalpha())}\n" for word in counts)
    (folder / "lang.lexicon").write_text(lexicon)
    for name, ends in ("lm.arpa", 10), ("lm.rescore_arpa", 15):
        (folder / name).write_bytes(gzip.compress(unigram(counts + Counter({"</s>": ends})).encode()))
    downloads = [f"{key}={address}/{key}" for key in keys]
    places = f"cache_dir={tmp_path / 'cache'}", f"exp_dir={tmp_path / 'run'}"
    little = "train.epochs=1", "decode.graph_beam=4" if recipe == "chain" else "units=char"

    status, _, err = asr_command("run", f"mini_librispeech/{recipe}", *corpus, *downloads, *places, *little)

    assert status == 0, err
    assert asked == [f"/{key}" for key in keys]
    result = json.loads((tmp_path / "run/results.json").read_text())["test"]
    assert result["wer_counts"]["tokens"] == len(words_of("dev-clean-2"))
    assert ("first_pass" in result) == (recipe == "chain")


@pytest.mark.parametrize(
    ("ending", "message"),
    [("lm#md5=" + 32 * "0", "has the checksum .* discarded"), ("lm#crc=1", "is no checksum"), ("no", "set lm.arpa to")],
)
def test_a_wrong_download_is_refused(served, tmp_path, ending, message):
    (served[0] / "lm").write_text(EVEN)
    with pytest.raises(UserError, match=message):
        named_file(tmp_path / "cache", "lm.arpa", f"{served[1]}/{ending}")


def test_a_language_model_on_the_command_line_replaces_all_of_the_recipes(tmp_path):
    (tmp_path / "mine.yaml").write_text("defaults: [/an4/tdnn, _self_]\nlm: {arpa: small, rescore_arpa: large}\n")

    def sources(*overrides):
        lm = compose("mine", overrides, [tmp_path]).lm
        return lm.arpa, lm.corpus, lm.rescore_arpa

    assert sources("lm.corpus=books") == (None, "books", None)
    assert sources("lm.arpa=own") == ("own", None, None)
    assert sources("lm.rescore_arpa=own", "lm.corpus=null") == ("small", None, "own")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (" \n", "has no words"),
        (EVEN, "is an ARPA file"),
        ("u1 a\nu2 b\nu3 a\n", "start with ids"),
        ("path,text\n1.wav,a b\n2.wav,b\n3.wav,a\n", "start with ids, such as 1.wav"),
        ('{"audio_filepath": "1.wav", "text": "a"}\n', "has JSON lines"),
    ],
)
def test_a_file_that_is_no_plain_text_is_refused(tmp_path, text, message):
    (tmp_path / "text").write_text(text)
    with pytest.raises(UserError, match=message):
        read_sentences(tmp_path / "text")


@pytest.mark.parametrize(
    ("transcript", "expected"),
    [("IT'S ON", "IT'S THE END"), ("it's on", "it's the end"), ("It's on, Tom.", "It’s the End.")],
)
def test_text_takes_the_form_of_ready_made_transcripts(transcript, expected):
    assert normaliser_like([transcript])("It’s the End.") == expected
