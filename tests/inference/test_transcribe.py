import gzip
import json
import shutil
import subprocess
import sys

import kaldialign
import numpy as np
import pytest
import soundfile
import torch
import yaml
from scipy.signal import resample_poly
from support import tone_chain_recipe, tone_recipe
from tone_support import LEARN, TRANSDUCER, tones, write_learnable_corpus

from asr import Recognizer
from asr.audio.digital_silence import without_silence
from asr.cli import main
from asr.compose import compose
from asr.errors import UserError
from asr.families.trained import TrainedRun
from asr.ops import use_kernels
from asr.scoring import read_transcripts

pytestmark = pytest.mark.xdist_group("transcribe")

RECIPES = {
    "transducer": lambda folder, *more, **exp: tone_recipe(folder, *TRANSDUCER, *more, **exp),
    "chain": tone_chain_recipe,
}
ONLY_GO = "\\data\\\nngram 1=4\n\\1-grams:\n-99 <s>\n-0.3 </s>\n-0.05 GO\n-9 STOP\n\\end\\\n"
SAID = ["ONE", "GO", "TWO"]


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tones")
    write_learnable_corpus(folder)
    for family, recipe in RECIPES.items():
        assert main(recipe(folder, *LEARN, exp=family)) == 0
    soundfile.write(folder / "said.wav", tones(SAID)[0], 16000)
    return folder


@pytest.fixture
def copy(home, tmp_path):
    return lambda family: shutil.copytree(home / family, tmp_path / "run")


@pytest.fixture
def rerun(home, tmp_path, asr_command):
    """Runs later stages on the copy."""

    def call(family, *more, status=0):
        found, _, err = asr_command(*RECIPES[family](home, *LEARN, *more), f"exp_dir={tmp_path / 'run'}")
        assert found == status, err
        return err

    return call


def edit_config(run, **sections):
    (run / "config.yaml").write_text(yaml.safe_dump(yaml.safe_load((run / "config.yaml").read_text()) | sections))


def snapshot(folder):
    return {path: path.stat().st_mtime_ns for path in [folder, *folder.rglob("*")]}


@pytest.mark.parametrize("family", RECIPES)
def test_a_moved_folder_alone_gives_the_decode_stages_words_and_stays_untouched(home, copy, asr_command, family):
    run = copy(family)
    edit_config(run, cache_dir="gone", corpus={"_target_": "gone.Corpus"}, device="cuda", train={"init_from": "gone"})
    before, files = snapshot(run), sorted((home / "corpus/wav/test").iterdir())
    assert asr_command("transcribe", run, *files)[:2] == (0, (run / "decode/test/hyp.txt").read_text())
    assert snapshot(run) == before and any(read_transcripts(run / "decode/test/hyp.txt").values())


@pytest.mark.parametrize(("family", "slack"), [("transducer", 0.03), ("chain", 0.08)])
def test_words_are_timed_in_a_long_recording_at_another_rate(home, family, slack):
    words = SAID * 25
    samples, starts = tones(words, [3.0, *np.tile([0.1, 0.1, 1.5], 25)])
    found = Recognizer(home / family, ["decode.batch_seconds=5"]).transcribe(resample_poly(samples, 441, 160), 44100)
    assert found.duration == pytest.approx(len(samples) / 16000, abs=1e-3)
    pairs = kaldialign.align(words, found.text.split(), "")
    assert sum(said != heard for said, heard in pairs) <= 0.2 * len(words)
    timed = [
        any(
            word.text == said and max(abs(word.start - start), abs(word.end - start - 0.2)) <= slack
            for word in found.words
        )
        for said, start in zip(words, starts, strict=True)
    ]
    assert sum(timed) >= 0.9 * sum(said == heard for said, heard in pairs) and any(timed[-3:])


@pytest.mark.parametrize("family", RECIPES)
@pytest.mark.parametrize("seconds", [0.1, 5])
def test_zeros_only_move_the_words(home, family, seconds):
    recognizer, samples, zeros = Recognizer(home / family), tones(SAID)[0], np.zeros(int(seconds * 16000))
    plain = recognizer.transcribe(samples, 16000)
    found = recognizer.transcribe(np.concatenate([zeros, samples[:4800], zeros, samples[4800:], zeros]), 16000)
    assert found.text == plain.text == "ONE GO TWO" and found.duration == pytest.approx(plain.duration + 3 * seconds)
    for word, before, silences in zip(found.words, plain.words, (1, 2, 2), strict=True):
        shift = silences * seconds
        assert (word.start - shift, word.end - shift) == pytest.approx((before.start, before.end), abs=0.06)


@pytest.mark.parametrize("family", RECIPES)
def test_gated_ends_are_heard_as_in_a_corpus_and_the_words_keep_their_times(home, family, monkeypatch):
    recognizer, heard = Recognizer(home / family), []
    samples, starts = tones(SAID, [0.02, 0.1, 0.1, 0.02])
    gated = np.pad(samples, 16000).astype(np.float32)
    recognizer._transcriber._front_end.register_forward_pre_hook(lambda _, inputs: heard.append(inputs[0][0]))
    words = recognizer.transcribe(gated, 16000).words
    assert len(heard[0]) > len(samples) and np.array_equal(heard[0], without_silence(gated, 16000))
    assert [word.start for word in words] == pytest.approx(1 + starts, abs=0.06)


def test_both_sides_of_a_call_are_given(home, tmp_path, asr_command):
    left, right = tones(["ONE", "TWO"], [0.1, 2.8, 0.1])[0], tones(["GO"], [1.6, 1.6], seed=1)[0]
    soundfile.write(tmp_path / "call.wav", np.stack([left, right[: len(left)]], 1), 16000)
    call = "transcribe", home / "transducer", tmp_path / "call.wav"
    _, out, err = asr_command(*call, "--format", "json")
    assert [(word["word"], word["channel"]) for word in json.loads(out)["words"]] == [("ONE", 0), ("GO", 1), ("TWO", 0)]
    assert "speakers on the channels 0, 1" in err and asr_command(*call, "--channel", 1)[1] == "call GO\n"


def test_any_format_rate_depth_and_channel_gives_the_same_words(home, tmp_path, asr_command):
    samples, noise = tones(SAID)[0], np.random.default_rng(0).normal(0, 1e-3, (len(tones(SAID)[0]), 5))
    for name, rate, audio, options in [
        ("a.wav", 22051, samples, {"subtype": "PCM_24"}),
        ("b.flac", 44100, np.stack([samples, 0.8 * samples], 1), {}),
        ("c.ogg", 32000, samples, {}),
        ("d.opus", 48000, samples, {"format": "OGG", "subtype": "OPUS"}),
        ("e=1,é (2).mp3", 24000, samples, {}),
        ("f.sph", 16000, samples, {"format": "NIST", "subtype": "ULAW"}),
        ("g.wav", 16000, np.column_stack([noise, samples]), {"subtype": "FLOAT"}),
    ]:
        soundfile.write(tmp_path / name, resample_poly(audio, rate, 16000), rate, **options)
    files = sorted(tmp_path.iterdir())
    status, out, err = asr_command("transcribe", home / "transducer", *files)
    assert (status, out) == (0, "".join(f"{path.stem} ONE GO TWO\n" for path in files)) and "first space" in err
    assert asr_command("transcribe", home / "transducer", files[-1], "--channel", 0)[1] == "g\n"


@pytest.mark.parametrize("family", RECIPES)
def test_bad_files_are_listed_together_and_stop_no_other(home, tmp_path, asr_command, monkeypatch, family):
    monkeypatch.chdir(tmp_path)
    for name, samples in {"none": [], "one": [0.5], "silent": np.zeros(16000), "nan": [np.nan] * 999}.items():
        soundfile.write(f"{name}.wav", np.array(samples), 8000, "FLOAT")
    for name, content in {"empty": b"", "text": b"no audio", "half": (home / "said.wav").read_bytes()[:9000]}.items():
        (tmp_path / f"{name}.wav").write_bytes(content)
    bad = ["nan.wav", "empty.wav", "text.wav", "half.wav", "missing.wav"]
    status, out, err = asr_command(
        "transcribe", home / family, "none.wav", *bad, "one.wav", "silent.wav", home / "said.wav"
    )
    assert (status, out) == (2, "none\none\nsilent\nsaid ONE GO TWO\n")
    assert [line.split(":")[0].strip() for line in err.partition("5 of 9 file(s)")[2].splitlines()[1:]] == bad


def test_arrays_and_tensors_give_what_the_file_does(home):
    state, recognizer = torch.get_rng_state(), Recognizer(home / "transducer", ["device=cpu"])
    expected, (whole, rate) = recognizer.transcribe(home / "said.wav"), soundfile.read(home / "said.wav", dtype="int16")
    assert torch.equal(state, torch.get_rng_state()) and str(expected) == "ONE GO TWO"
    assert recognizer.transcribe(torch.tensor(whole / 2**15).bfloat16(), rate).text == expected.text
    for samples in whole, whole / 2**15, np.stack([0 * whole, whole], 1), torch.tensor(whole / 2**15)[None]:
        assert recognizer.transcribe(samples, rate) == expected
    for arguments in (whole,), (whole, 0), (whole[None, None], rate), (whole.astype(int), rate), ([np.nan], rate):
        with pytest.raises(UserError):
            recognizer.transcribe(*arguments)


def test_out_holds_a_file_for_each_recording_and_equal_stems_never_overwrite(home, tmp_path, asr_command):
    other, twin = (shutil.copy(home / "said.wav", tmp_path / name) for name in ("other one.wav", "said.wav"))
    call = "transcribe", home / "transducer", home / "said.wav"
    assert asr_command(*call, other, "--format", "srt", "--out", tmp_path / "out")[:2] == (0, "")
    assert (tmp_path / "out/other one.srt").read_text().endswith("\nONE GO TWO\n\n") and (
        tmp_path / "out/said.srt"
    ).exists()
    assert [line.split()[0] for line in asr_command(*call, other, "--format", "ctm")[1].splitlines()[::3]] == [
        "other_one",
        "said",
    ]
    assert [json.loads(line)["file"] for line in asr_command(*call, twin, "--format", "json")[1].splitlines()] == [
        str(call[2]),
        str(twin),
    ]
    for more, status in ([], 0), (["--format", "ctm"], 2), (["--out", tmp_path / "out"], 2):
        found, _, err = asr_command(*call, twin, *more)
        assert found == status and "same stem" in err


@pytest.mark.parametrize(
    ("arguments", "cure"),
    [
        ("decode=bean", "Did you mean 'beam'"),
        ("decode.bean=2", "Did you mean 'decode.beam'"),
        ("decode.beam=0", "at least 1"),
        ("decode.beam=[", "cannot be read"),
        ("model.width=3", "cannot be set for a trained model"),
        ("kernels=fast", "The choices are auto, fused, torch"),
        ("kernels.lstm=fast", "kernels.lstm=fast is not allowed"),
        ("decode=graph", "decode is for a chain model"),
        ("decode.checkpoint=worst", "Choose from best, final"),
        ("lm.arpa=nowhere", "nowhere is not a file"),
        ("decode=greedy lm.arpa=a", "needs decode=beam"),
        ("--channel 1", "has no channel 1"),
        ("--piece-seconds 0", "at least 2"),
        ("b.wav --format srt", "Add --out"),
    ],
)
def test_wrong_arguments_get_their_cure(home, asr_command, arguments, cure):
    status, out, err = asr_command("transcribe", home / "transducer", home / "said.wav", *arguments.split())
    assert (status, out) == (2, "") and cure in err


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [("", "fused"), ("kernels=torch", "torch"), ("kernels.norm_block=fused kernels=torch", "fused")],
)
def test_the_kernels_can_be_chosen(home, asr_command, monkeypatch, overrides, expected):
    choices = []
    monkeypatch.setattr("asr.recognizer.use_kernels", lambda **given: choices.append(given) or use_kernels(**given))
    status, out, _ = asr_command("transcribe", home / "transducer", home / "said.wav", "device=cpu", *overrides.split())
    assert (status, out, [each["norm_block"] for each in choices]) == (0, "said ONE GO TWO\n", [expected])


@pytest.mark.parametrize(
    "override",
    ["decode.averaged=no", "decode.averaged=False", "decode.averaged=0", "+decode.beam=010", "decode.beam=1,2",
     "decode.blank_penalty=1e-1", "decode.lm_weights=[7,8,]", "decode.checkpoint=no", "decode.max_tokens=null"],
)  # fmt: skip
def test_an_override_means_the_same_as_in_asr_run(home, override):
    def outcome(read):
        try:
            return read().decode
        except UserError as error:
            return str(error)

    of_run = outcome(lambda: compose("an4/rnnt", [override]))
    assert outcome(lambda: TrainedRun(home / "transducer", [override]).settings) == of_run
    assert override != "decode.averaged=no" or of_run.averaged is False


def test_unfinished_and_damaged_folders(home, copy, asr_command):
    run = copy("transducer")

    def said(status):
        found, _, err = asr_command("transcribe", run, home / "said.wav")
        assert found == status
        return err

    (run / "checkpoints/final.pt").write_bytes(b"PK")
    assert "final.pt is damaged" in said(2)
    for removed, used in ("final", "best.pt"), ("best", "step-000000240.pt"):
        (run / f"checkpoints/{removed}.pt").unlink()
        assert f"final.pt is missing, so its checkpoint {used}" in said(0)
    (run / "lang/tokens.txt").write_text("<blk> 0\n<unk> 1\n")
    assert "does not fit" in said(2)
    (run / "lang/tokens.txt").unlink()
    assert "tokens.txt is missing" in said(2)
    assert f"Did you mean {run}" in asr_command("transcribe", run.parent, home / "said.wav")[2]


@pytest.mark.slow
def test_fusion_in_the_decode_stage_is_kept_for_transcribing(home, copy, rerun, tmp_path, asr_command):
    run, arpa = copy("transducer"), tmp_path / "lm (é).gz"
    arpa.write_bytes(gzip.compress(ONLY_GO.encode()))
    fused, hyp = (f"lm.arpa={arpa}", "decode.fusion_weight=10"), run / "decode/test/hyp.txt"
    plain = hyp.read_text()
    assert "cannot spell 1 of the 2 words" in rerun("transducer", *fused, "--stage", "5")
    assert "TWO" in plain and "TWO" not in hyp.read_text() and "GO" in hyp.read_text()
    assert json.loads((run / "results.json").read_text())["lm"]["arpa"] == str(arpa)
    arpa.write_text(ONLY_GO.replace("GO", "go"))
    assert "Run with --stage decode" in rerun("transducer", *fused, "--stage", "6", status=2)
    assert "spell no word" in rerun("transducer", *fused, "--stage", "5", status=2)
    arpa.unlink()
    call = "transcribe", run, *sorted((home / "corpus/wav/test").iterdir())
    assert asr_command(*call)[1] == hyp.read_text() and asr_command(*call, "lm.arpa=null")[1] == plain
    rerun("transducer", "decode.fusion_weight=10", "--stage", "5")
    assert hyp.read_text() == plain == asr_command(*call)[1]


@pytest.mark.slow
def test_a_chain_runs_graph_follows_the_last_decode(home, copy, rerun, tmp_path):
    run, arpa = copy("chain"), tmp_path / "lm.arpa"
    arpa.write_text(ONLY_GO)
    assert set(Recognizer(run, [f"lm.arpa={arpa}"]).transcribe(home / "said.wav").text.split()) == {"GO"}
    assert Recognizer(run).transcribe(home / "said.wav").text == "ONE GO TWO"
    assert (
        Recognizer(
            run,
            ["decode.penalties=[100]", "decode.lm_weights=[100]", "decode.graph_beam=500", "decode.lattice_beam=500"],
        )
        .transcribe(home / "said.wav")
        .text
        == ""
    )
    rerun("chain", f"lm.arpa={arpa}", "--stage", "5")
    arpa.unlink()
    assert set(Recognizer(run).transcribe(home / "said.wav").text.split()) == {"GO"}


def test_a_chain_folder_of_the_first_release_uses_its_cache_until_a_decode_completes_it(home, copy, rerun, asr_command):
    run = copy("chain")
    shutil.rmtree(run / "lang/lm")
    (run / "lang/lengths.json").unlink()
    for path in run.glob("decode/*/done.json"):
        done = json.loads(path.read_text())
        done["decode"] = {key: value for key, value in done["decode"].items() if key[:6] not in ("fusion", "checkp")}
        path.write_text(json.dumps(done))
    call = "transcribe", run, home / "said.wav"
    status, out, err = asr_command(*call)
    assert (status, out) == (0, "said ONE GO TWO\n") and "--stage decode" in err
    status, _, err = asr_command(*call, "cache_dir=gone")
    assert status == 2 and "--stage decode" in err
    assert rerun("chain", "--stage", "decode").count(f"reusing {run / 'decode'}") == 2
    assert asr_command(*call, "cache_dir=gone")[:2] == (0, out) and (run / "lang/lengths.json").exists()


def test_the_decode_stage_takes_the_checkpoint_that_is_named(copy, rerun):
    run = copy("transducer")
    state = torch.load(run / "checkpoints/best.pt")
    state["average"]["joint.output.bias"][0] = 1e3
    torch.save(state, run / "checkpoints/best.pt")
    rerun("transducer", "decode.checkpoint=best", "--stage", "5")
    assert json.loads((run / "results.json").read_text())["test"]["wer"] == 100


@pytest.mark.slow
def test_an_lstm_transducer_with_trimmed_silence_keeps_the_recordings_times(home, tmp_path, asr_command):
    model = "model=mlperf", "model.width=8", "model.predictor_width=8", "model.joint_width=8", "features=mlperf"
    places = tone_recipe(home, exp=tmp_path / "run")[:5]
    more = "units=char", "loss.ctc_weight=0", "train.max_steps=1", "decode=greedy", "decode.blank_penalty=5"
    assert asr_command(*places, *model, *more, "features.trim_db=20", "features.train_from=cache")[0] == 0
    files = sorted((home / "corpus/wav/test").glob("an*"))
    lines = asr_command("transcribe", tmp_path / "run", *files)[1].splitlines()
    assert lines == (tmp_path / "run/decode/test/hyp.txt").read_text().splitlines()[:4]
    words = Recognizer(tmp_path / "run").transcribe(tones(["GO"], [0.7, 0.1])[0], 16000).words
    assert words and all(0.55 <= word.start <= word.end <= 1 for word in words)


def test_importing_the_package_or_asking_for_help_loads_no_torch():
    code = "import sys, asr, asr.commands.transcribe, asr.commands.export; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


@pytest.mark.slow
def test_transcribing_loads_no_stage_trainer_lhotse_or_tensorboard(home):
    code = (
        "import sys, asr.recognizer\n"
        "for run in sys.argv[2:]: asr.recognizer.Recognizer(run).transcribe(sys.argv[1])\n"
        "print(*sys.modules)"
    )
    arguments = [home / "said.wav", *(home / family for family in RECIPES)]
    loaded = set(subprocess.check_output([sys.executable, "-c", code, *arguments], text=True).split())
    assert "asr.families.chain" in loaded
    assert not loaded & {"asr.stages", "asr.compose", "asr.training.trainer", "lhotse", "tensorboard"}
