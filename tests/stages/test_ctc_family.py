"""A CTC model through every command, on the corpus of tones."""

import json
import shutil

import pytest
import soundfile
import torch
from own_data import command, write_folder
from support import scalars, tone_ctc_recipe, write_tone_corpus
from tone_support import LEARN, tone_sentences, tones

from asr import Recognizer
from asr.cli import main
from asr.compose import compose
from asr.errors import UserError
from asr.runs import RunFolder
from asr.stages import prepared_trainer

pytestmark = pytest.mark.xdist_group("ctc")

QUICK = [word.replace("model.", "encoder.") for word in LEARN]
QUICK += ["optim=adam", "train.epochs=10", "decode.graph_blank_penalty=0"]
ONLY_GO = "\\data\\\nngram 1=4\n\\1-grams:\n-99 <s>\n-0.3 </s>\n-0.05 GO\n-9 STOP\n\\end\\\n"
SAID = ["ONE", "GO", "GO"]


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ctc")
    write_tone_corpus(folder / "corpus", short_test_clips=[0])
    with (folder / "corpus/etc/an4_train.transcription").open("a") as transcripts:
        for number, (words, samples) in enumerate(tone_sentences(100)):
            soundfile.write(folder / f"corpus/wav/train/more{number}-a-b.wav", samples, 16000)
            transcripts.write(f"{' '.join(words)} (more{number}-a-b)\n")
    assert main(tone_ctc_recipe(folder, *QUICK)) == 0
    (folder / "go.arpa").write_text(ONLY_GO)
    return folder


def results(folder):
    return json.loads((folder / "results.json").read_text())


@pytest.mark.slow
@pytest.mark.parametrize("method", ["graph", "greedy"])
def test_a_moved_run_transcribes_with_word_times(home, tmp_path, method):
    run = shutil.copytree(home / "run", tmp_path / "run")
    samples, starts = tones(SAID, (0.1, 0.2, 0.2, 0.1))
    words = Recognizer(run, [f"decode={method}", f"cache_dir={tmp_path / 'none'}"]).transcribe(samples, 16000).words
    assert [word.text for word in words] == SAID
    assert [word.start for word in words] == pytest.approx(starts, abs=0.04)
    assert [word.end for word in words] == pytest.approx(starts + 0.2, abs=0.04)


@pytest.mark.slow
def test_another_language_model_needs_the_graph(home):
    overrides = [f"lm.arpa={home / 'go.arpa'}", "decode.graph_beam=100"]
    assert set(Recognizer(home / "run", overrides).transcribe(tones(SAID)[0], 16000).text.split()) == {"GO"}
    for key in "lm.arpa", "lm.rescore_arpa":
        with pytest.raises(UserError, match=f"{key} needs decode=graph"):
            Recognizer(home / "run", [f"{key}={home / 'go.arpa'}", "decode=greedy"])


@pytest.mark.slow
def test_eval_repeats_the_runs_result_and_compares_the_searches(home, tmp_path, asr_command):
    own = results(home / "run")
    assert own["test"]["wer"] == pytest.approx(20)  # the two words of the empty clip, of ten
    status, _, err = asr_command("eval", home / "run", "test", "--out", tmp_path / "graph")
    assert status == 0 and results(tmp_path / "graph")["test"]["wer_counts"] == own["test"]["wer_counts"], err
    status, out, err = asr_command("eval", home / "run", "dev", "--out", tmp_path / "both", "-m", "decode=greedy,graph")
    assert status == 0 and "greedy" in out and "graph" in out, err


@pytest.mark.slow
def test_a_run_is_decoded_again_greedily_and_then_with_outside_text_and_rescoring(home, tmp_path, asr_command):
    run = shutil.copytree(home / "run", tmp_path / "run")
    again = *tone_ctc_recipe(home, *QUICK), f"exp_dir={run}", "--stage", "decode"
    status, _, err = asr_command(*again, "decode=greedy")
    assert status == 0 and results(run)["decode"]["method"] == "greedy", err
    with pytest.raises(UserError, match="was last decoded without a graph"):
        Recognizer(run, ["decode=graph"])
    (tmp_path / "text").write_text("ONE GO GO\nTWO STOP\n" * 5)
    status, _, err = asr_command(*again, "decode=graph", f"lm.corpus={tmp_path / 'text'}", "lm.graph_ngrams=3")
    assert status == 0 and "STOP" in err, err
    assert RunFolder(run).decoded("dev").read_record()["rescoring"]
    assert Recognizer(run).transcribe(tones(SAID)[0], 16000).text.split() == SAID


@pytest.mark.slow
def test_the_marks_of_a_sentences_ends_do_not_change_the_graphs_model(home, tmp_path, asr_command):
    for name, line in ("plain", "GO ONE"), ("marked", "<s> GO ONE </s>"):
        (tmp_path / name).write_text(f"u1 {line}\nu2 {line}\n")
        places = f"exp_dir={tmp_path / 'run'}", f"cache_dir={tmp_path / 'cache'}"
        status, _, err = asr_command(*tone_ctc_recipe(home), *places, f"lm.text={tmp_path / name}", "--stop-stage=lang")
        assert status == 0, err
    plain, marked = (path.read_text() for path in tmp_path.glob("cache/graph/*/lm.arpa"))
    assert plain == marked and "<s> GO" in marked


@pytest.mark.parametrize("override", ["decode.blank_penalty=1", "decode.rescore_beam=1"])
def test_a_key_that_this_graph_search_does_not_read_gets_a_warning(override, capsys):
    compose("an4/ctc", [override])
    assert f"{override.partition('=')[0]} has no effect" in capsys.readouterr().err


@pytest.mark.slow
def test_fine_tuning_with_other_units_keeps_the_encoder_and_the_rows_of_shared_units(home):
    _, recipe, *words = tone_ctc_recipe(home, "units=char", f"train.init_from={home / 'run'}", exp="tuned")
    settings = compose(recipe, [word for word in words if not word.startswith("encoder.") and word != "units=word"])
    found = prepared_trainer(settings, torch.device("cpu")).model.state_dict()
    source = RunFolder(home / "run")
    for name, saved in source.read_weights(source.model).items():
        if name.startswith("ctc_output"):
            assert torch.equal(found[name][:2], saved[:2]) and not torch.equal(found[name][2], saved[2])
        else:
            assert torch.equal(found[name], saved)


@pytest.mark.slow
def test_the_custom_conformer_becomes_a_ctc_model_with_automatic_units(tmp_path, asr_command):
    write_folder(tmp_path / "data")
    small = "encoder.width=16", "encoder.layers=2", "encoder.heads=2", "encoder.feed_forward=16", "train.max_steps=2"
    status, _, err = asr_command(*command(tmp_path, "conformer", "model=ctc", "loss=ctc", "decode=graph", *small))
    assert status == 0 and "units.kind=word" in err and "the decoding graph" in err, err
    assert len(scalars(tmp_path / "run")["train/intermediate_ctc_loss"]) == 2


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("backend=k2", "a CTC model has neither"),
        ("decode=beam", "model is for a CTC model, loss is for a CTC model, decode is for a transducer"),
        ("loss.intermediate_weight=1", "loss.intermediate_weight=1.0 is not allowed"),
    ],
)
def test_what_does_not_fit_a_ctc_model_is_refused(override, message):
    with pytest.raises(UserError, match=message):
        compose("an4/ctc", [override])
