import json
from dataclasses import dataclass

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from asr.local.demo import Demo
from support import TINY, TINY_CONFORMER
from torch import nn

from asr import Recognizer
from asr.families.trained import TrainedRun
from asr.models.transducer import TransducerSettings
from asr.runs import RunFolder
from asr.scoring import read_transcripts, score
from asr.search import greedy_search

TINY_CTC = [word.replace("model.", "encoder.") for word in TINY if "joint" not in word]


@pytest.fixture(scope="module")
def demo_test_set():
    return {cut.supervisions[0].id: cut.load_audio()[0] for cut in Demo().prepare(Demo.bundled)["test"]}


@pytest.mark.slow
@pytest.mark.xdist_group("demo")
def test_sherpa_onnx_gives_the_demos_greedy_transcripts_and_takes_any_length(demo_run, demo_test_set, sherpa):
    ours, clips = read_transcripts(demo_run / "decode/test/hyp.txt"), list(demo_test_set.values())
    long = np.resize(np.concatenate(clips), 7 * 60 * 16000)
    empty, _, _, joined, *found = sherpa(demo_run, [long[:0], long[4000:6400], long[4000:8800], long, *clips])
    assert json.loads((demo_run / "results.json").read_text())["decode"]["method"] == "greedy"
    assert np.mean([words == ours[name] for name, words in zip(demo_test_set, found, strict=True)]) >= 0.99
    assert empty == [] and len(joined) > sum(map(len, found))


@pytest.mark.slow
@pytest.mark.xdist_group("demo")
def test_the_demos_test_set_as_one_recording_and_its_confidences_in_noise(demo_run, demo_test_set):
    refs, recognizer = read_transcripts(demo_run / "decode/test/ref.txt"), Recognizer(demo_run)
    joined = recognizer.transcribe(np.concatenate(list(demo_test_set.values())), 16000).text.split()
    rate = score({"all": [word for name in demo_test_set for word in refs[name]]}, {"all": joined}).rate
    assert rate <= json.loads((demo_run / "results.json").read_text())["test"]["wer"] + 3
    draw, right, wrong = np.random.default_rng(0), [], []
    for name, clip in list(demo_test_set.items())[::2]:
        for word in recognizer.transcribe(clip + draw.normal(0, 0.2 * clip.std(), len(clip)), 16000).words:
            (right if word.text in refs[name] else wrong).append(word.confidence)
    assert min(len(right), len(wrong)) >= 10 and np.greater.outer(right, wrong).mean() > 0.7


@pytest.mark.slow
@pytest.mark.parametrize(
    ("overrides", "rate"),
    [
        ("features=fbank40 model.context=3 model.subsampling=2 model.input_bins=31 decode.blank_penalty=1", 16000),
        ("units=char features.sample_rate=8000 features.num_mel_bins=23 model.context=1", 8000),
    ],
)
def test_other_features_contexts_and_odd_symbols_come_through(untrained, sherpa, overrides, rate):
    draw = np.random.default_rng(0)
    clips = [draw.normal(0, np.repeat(draw.uniform(0, 0.3, size), rate // 20)) for size in (1, 3, 6, 20, 41, 9)]
    for _ in range(200):  # many random models say one thing or nothing, which would prove little
        recognizer = Recognizer(run := untrained(*TINY, *overrides.split(), text="<unk> 7 né <0x41> #0 l'a привет"))
        ours = [recognizer.transcribe(clip, rate).text.split() for clip in clips]
        if varied := len(set("".join(map("".join, ours)))) > 4:
            break
    assert varied and sherpa(run, clips, rate) == ours


@pytest.mark.slow
def test_a_ctc_model_comes_through_with_its_blank_penalty(untrained, sherpa):
    draw = np.random.default_rng(0)
    clips = [draw.normal(0, np.repeat(draw.uniform(0, 0.3, size), 800)) for size in (1, 3, 6, 20, 41, 9, 12, 2, 30)]
    overrides = *TINY_CTC, "units=char", "encoder.subsampling=3", "decode=greedy", "decode.blank_penalty=3"
    run = untrained(*overrides, "model.blank_prior=0.6", recipe="an4/ctc", text="7 né l'a привет")
    ours, unpenalised = (
        [recognizer.transcribe(clip, 16000).text.split() for clip in clips]
        for recognizer in (Recognizer(run), Recognizer(run, ["decode.blank_penalty=0"]))
    )
    assert ours != unpenalised and len(set("".join(map("".join, ours)))) > 2
    assert sherpa(run, [clips[0][:0], *clips]) == [[], *ours]


@pytest.mark.parametrize(("choice", "drops"), [("cut", True), ("keep", False)])
def test_the_graph_drops_frames_of_digital_silence_unless_it_is_kept(untrained, asr_command, tmp_path, choice, drops):
    assert asr_command("export", untrained(*TINY), tmp_path / "out", f"features.digital_silence={choice}")[0] == 0
    graph = onnxruntime.InferenceSession(tmp_path / "out/encoder.onnx")
    sound = np.random.default_rng(0).normal(-6, 1, (1, 42, 80)).astype(np.float32)
    with_zeros = np.pad(sound, ((0, 0), (30, 200), (0, 0)), constant_values=-15.942)
    (plain, frames), (padded, padded_frames) = (
        graph.run(None, {"x": x, "x_lens": np.array([x.shape[1]])}) for x in (sound[:, 1:-1], with_zeros)
    )
    assert (padded_frames == frames) == drops
    assert np.allclose(padded[0, : frames[0]], plain[0, : frames[0]], atol=1e-4) == drops


def test_a_ctc_export_states_its_frame_rate_and_replaces_no_transducers_tokens(untrained, asr_command, tmp_path):
    run = untrained(*TINY_CTC, "encoder.subsampling=2", recipe="an4/ctc")
    assert asr_command("export", run, tmp_path / "out")[0] == 0
    assert {path.name for path in (tmp_path / "out").iterdir()} == {"model.onnx", "tokens.txt"}
    facts = {fact.key: fact.value for fact in onnx.load(tmp_path / "out/model.onnx").metadata_props}
    assert facts["subsampling_factor"] == "2"
    assert "did not write for a model of this kind" in asr_command("export", untrained(*TINY), tmp_path / "out")[2]


@pytest.mark.slow
@pytest.mark.parametrize(
    "overrides",
    ["encoder=conformer", "encoder=fastconformer encoder.heads=2"],
)
def test_sherpa_onnx_runs_a_conformer_on_short_and_long_clips(untrained, sherpa, overrides):
    draw = np.random.default_rng(0)
    clips = [draw.normal(0, np.repeat(draw.uniform(0, 0.3, size), 800)) for size in (900, 1, 3, 6, 20, 41, 9, 14, 2)]
    # A new block changes its input too little to show a fault.
    enlarged = tuple(f"{layer}.weight" for layer in ("convolution", "pointwise", "merge", "query", "key", "distance"))
    for _ in range(30):  # many random models say one thing or nothing, which would prove little
        run = untrained(*overrides.split(), *TINY_CONFORMER, enlarged=enlarged)
        ours = whole_clip_words(run, clips)
        if varied := len({word for words in ours for word in words}) > 2:
            break
    long, *short = sherpa(run, clips)
    assert varied and short == ours[1:]
    # Among a thousand frames of a random model, the rounding of the features can decide a near tie.
    assert score({"long": ours[0]}, {"long": long}).rate <= 0.5


@torch.no_grad()
def whole_clip_words(run, clips):
    """Return the words of greedy search on clips that are not cut into pieces, which sherpa-onnx never does."""
    trained = TrainedRun(run, ["device=cpu"])
    lang, model, _ = trained.load()
    transcripts = []
    for clip in clips:
        features = trained.settings.features.build()(torch.tensor(clip).float()[None], torch.tensor([len(clip)]))
        enc, frames, _ = model.encode(*features)
        (tokens,) = greedy_search(model, enc, frames, 1)
        transcripts.append([lang.units.symbols[token].lstrip("▁") for token in tokens])
    return transcripts


class Gru(nn.GRU):
    def forward(self, features, lengths):
        return super().forward(features[:, ::4])[0], (lengths + 3) // 4


class Branching(nn.Linear):
    def forward(self, features, lengths):
        return super().forward(features) * (2 if features.shape[1] > 100 else 1), lengths


class Fourier(nn.Linear):
    def forward(self, features, lengths):
        return super().forward(torch.fft.fft(features).real), lengths


@dataclass(frozen=True)
class Own(TransducerSettings):
    kind: str = "Gru"

    def encoder(self, bins):
        return globals()[self.kind](bins, self.width, **{"batch_first": True} if self.kind == "Gru" else {})


@pytest.mark.parametrize(
    ("kind", "cause"), [("Gru", None), ("Branching", "differs from torch"), ("Fourier", "ONNX lacks")]
)
def test_an_own_encoder_is_exported_only_if_the_check_passes(
    untrained, asr_command, tmp_path, monkeypatch, kind, cause
):
    monkeypatch.setattr("asr.models.Own", Own, raising=False)
    (tmp_path / "conf/model").mkdir(parents=True)
    (tmp_path / "conf/model/own.yaml").write_text(f"_target_: asr.models.Own\nwidth: 8\nkind: {kind}\n")
    status, out, err = asr_command(
        "export", untrained("model=own", f"hydra.searchpath=[{tmp_path / 'conf'}]"), tmp_path / "out"
    )
    assert (status, bool(out), (tmp_path / "out").exists()) == ((2, False, False) if cause else (0, True, True)), err
    assert (cause or "agrees with torch") in err


def test_a_chain_model_is_refused_with_the_reason(untrained, asr_command, tmp_path):
    run = untrained("model=chain_small", "loss=lfmmi", "decode=graph")
    status, out, err = asr_command("export", run, tmp_path / "out")
    assert (status, out) == (2, "") and "chain model" in err and not (tmp_path / "out").exists()


def test_only_an_earlier_export_is_replaced(untrained, asr_command, tmp_path):
    run, out = untrained(*TINY), tmp_path / "out"
    assert asr_command("export", run, out)[0] == 0
    (out / "notes").write_text("mine")
    assert asr_command("export", run, out, "decode.averaged=false")[0] == 0
    assert {path.name for path in out.iterdir()} == {
        "encoder.onnx",
        "decoder.onnx",
        "joiner.onnx",
        "tokens.txt",
        "notes",
    }
    assert "did not write" in asr_command("export", run, run / "lang")[2]
    assert "cannot make the folder" in asr_command("export", run, out / "notes")[2]
    assert "does not change an export" in asr_command("export", run, out, "decode=beam")[2]


def test_int8_files_go_with_their_export_and_a_users_own_stay(untrained, asr_command, tmp_path):
    run, out = untrained(*TINY, "model.width=512"), tmp_path / "out"
    status, code, err = asr_command("export", run, out, "--int8")
    assert status == 0 and code.count(".int8.onnx") == 3 and "in int8 within" in err and "WARNING" not in err
    assert (out / "encoder.int8.onnx").stat().st_size < 0.7 * (out / "encoder.onnx").stat().st_size
    assert asr_command("export", run, out)[0] == 0
    assert not list(out.glob("*.int8.onnx"))
    (out / "joiner.int8.onnx").write_text("mine")
    assert "holds joiner.int8.onnx" in asr_command("export", run, out, "--int8")[2]
    assert asr_command("export", run, out)[0] == 0
    assert (out / "joiner.int8.onnx").read_text() == "mine"


def test_a_model_that_does_not_bear_int8_is_refused(untrained, asr_command, tmp_path):
    folder = RunFolder(untrained(*TINY))
    weights = folder.read_weights(folder.model)
    # One huge input of the joint's output layer, which it ignores, leaves the others no levels.
    weights["to_joint.bias"][0] = 1e6
    weights["joint.output.weight"][:, 0] = 0
    folder.write_final_model({"model": weights, "average": weights})
    status, _, err = asr_command("export", folder.path, tmp_path / "out", "--int8")
    assert status == 2 and "joiner.int8.onnx differs" in err and "without --int8" in err
    assert not (tmp_path / "out").exists()
