"""Text, lexicons and ARPA files through the stages of a run."""

import json

import pytest
import yaml
from own_data import TINY, command, survey, write_folder

from asr.families.chain_lang import read_lang


def write_texts(folder, *texts):
    for index, (_, path, _, _) in enumerate(write_folder(folder / "data")):
        path.with_suffix(".txt").write_text(texts[index % len(texts)], "utf-8")


def test_the_language_and_the_markers_are_found_and_the_lexicon_follows(asr_command, tmp_path):
    write_texts(tmp_path, "Ilık <COMMA> su<unk>", "su[ISLIK] ılık", "ignore_time_segment_in_scoring")
    (tmp_path / "dict").write_text("ILIK\t0.5\t0.1\t2.0\t0.9\tɯ l\nsu\ts u\nsu.\ts a\n[ISLIK]\tspn\n", "utf-8")
    status, _, err = asr_command(*command(tmp_path, "tdnn", f"lang.lexicon={tmp_path / 'dict'}", "--stop-stage=lang"))
    assert status == 0 and "corpus.language=tr corpus.markers=remove" in err and "are left out: su.;" in err, err
    pronouncer = read_lang(next(tmp_path.glob("cache/lang/*/lang.json")).parent).pronouncer
    assert pronouncer.lexicon().pronunciations == {"ılık": [["ɯ", "l"]], "su": [["s", "u"]], "[islik]": [["<spn>"]]}
    assert pronouncer.weights == {"ılık": [(0.5, 0.1, 2.0, 0.9)]} and "trained as noise" not in err
    assert len(json.loads((tmp_path / "run/data_report.json").read_text())["set_aside"]["train"]) > 0


def test_music_may_be_kept_as_silence_but_an_unscored_segment_may_not(tmp_path):
    write_texts(tmp_path, "go", "<MUSIC>", "ignore_time_segment_in_scoring")
    found = survey(tmp_path / "data", tmp_path / "store", keep_empty=True)
    assert sorted(clip.text for clip in found.sets["train"]) == [""] * 8 + ["go"] * 8
    assert ["is marked ignore_time" in reason for _, reason in found.set_aside["train"]] == [True] * 8


def test_too_large_an_arpa_file_is_refused_before_any_stage(asr_command, tmp_path):
    write_folder(tmp_path / "data")
    (tmp_path / "lm").write_text("\\data\\\nngram 1=200003\nngram 2=764583220\n\n\\1-grams:\n")
    status, _, err = asr_command(*command(tmp_path, "tdnn", f"lm.arpa={tmp_path / 'lm'}"))
    assert status == 2 and "over the limit of 200 million" in err and "== stage" not in err, err


@pytest.mark.slow
def test_a_run_that_began_before_the_rules_had_versions_resumes_on_its_own_text(asr_command, tmp_path):
    write_texts(tmp_path, "Ilık คำ", "no[cough] <COMMA>")
    (tmp_path / "dict").write_text("Ilık i l\nคำ k a\nno n o\nno. n u m\ncough k o f\n<COMMA> k\n", "utf-8")
    short = "train.max_steps=2", "train.checkpoint_steps=1", "kernels=torch", "--stop-stage=train"
    arguments = command(tmp_path, "tdnn", *TINY, f"lang.lexicon={tmp_path / 'dict'}", *short)
    assert asr_command(*arguments, "corpus.text_rules=1", "corpus.language=null")[0] == 0
    run = tmp_path / "run"
    config = yaml.safe_load((run / "config.yaml").read_text())
    for key in "text_rules", "language", "markers":
        del config["corpus"][key]
    (run / "config.yaml").write_text(yaml.safe_dump(config))
    info = json.loads((run / "run.json").read_text())
    del info["overrides"]
    (run / "run.json").write_text(json.dumps(info))
    for name in "final.pt", "step-000000002.pt":
        (run / "checkpoints" / name).unlink()

    status, _, err = asr_command(*arguments)
    assert status == 0 and "resuming after step 1" in err and "keeping corpus.text_rules=1" in err, err
    words = read_lang(run / "lang").pronouncer.words
    assert words.keys() == {"ilık", "ค\u0e4d\u0e32", "no", "cough", "<comma>"} and len(words["no"]) == 2
