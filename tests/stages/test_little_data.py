"""The defaults for little speech with an open vocabulary."""

import shutil

import numpy as np
import pytest
from own_data import TINY, command, settings_of, write_folder

from asr.compose import compose
from asr.optim import Adam, Lamb, Muon
from asr.settings import flatten
from asr.settings.keys import as_override
from asr.stages import little_data


def write_open_vocabulary(folder):
    """Write a corpus in which nearly every word is new."""
    draw = np.random.default_rng(0)
    for _, path, _, _ in write_folder(folder):
        path.with_suffix(".txt").write_text(" ".join("".join(draw.choice(list("abcdefg"), 3)) for _ in range(2)))


def test_little_data_with_an_open_vocabulary_is_spelled_unless_a_model_is_named(asr_command, tmp_path):
    write_open_vocabulary(tmp_path / "data")
    status, _, err = asr_command(*command(tmp_path, "tdnn", *TINY, "train.epochs=1"))
    assert status == 0 and "lm.letter_order=5" in err and "from a 5-gram, has 14 words" in err, err
    assert err.index("too little to train a chain model from scratch") < err.index("asr import") < err.index("stage 0")
    status, out, err = asr_command("transcribe", tmp_path / "run", next((tmp_path / "data").rglob("*.wav")))
    assert status == 0 and "<+>" not in out + (tmp_path / "run/decode/test/hyp.txt").read_text(), err
    (tmp_path / "text").write_text("abc abd\n")
    named = settings_of(tmp_path, "tdnn", f"lm.corpus={tmp_path / 'text'}", f"exp_dir={tmp_path / 'other'}")
    assert (named.lm.letter_order, named.decode.xent_share, named.decode.copies) == (None, 0, 3)


@pytest.mark.parametrize("family", ["rnnt", "tdnn"])
def test_every_rule_finds_the_value_that_it_expects_in_the_recipe(tmp_path, family):
    write_open_vocabulary(tmp_path / "data")
    usual = settings_of(tmp_path, family, "train.little_data=false")
    chosen = flatten(settings_of(tmp_path, family).values)
    rules = {
        "rnnt": little_data._FOR_TRANSDUCER | little_data._FOR_TDNNF_TRANSDUCER | little_data._FOR_CTC_HEAD,
        "tdnn": little_data._FOR_CHAIN,
    }[family] | little_data._MUON
    for key, change in rules.items():
        assert as_override(key, chosen[key]) == as_override(key, change.better)
    assert (usual.optim.optimizer_class, usual.augment.time_masks, usual.values["optim"]["lr"]) == (Adam, 2, 3e-3)


def test_a_closed_vocabulary_keeps_the_usual_values(tmp_path):
    write_folder(tmp_path / "data")
    settings = settings_of(tmp_path, "rnnt")
    assert (settings.train.little_data, settings.optim.optimizer_class, settings.lm.letter_order) == (False, Adam, None)


@pytest.mark.parametrize(
    ("override", "rule", "expected"),
    [
        ("seed=2", Muon, {"optim.lr": 5e-3, "units.kind": "char"}),
        ("optim=adam", Adam, {"optim.lr": 3e-3, "augment.time_masks": 20}),
        ("optim=lamb", Lamb, {}),
        ("optim.weight_decay_mode=l2", Adam, {"optim.weight_decay": 0.05}),
        ("optim.lr=3e-3", Muon, {"optim.lr": 3e-3}),
        ("optim.lr_scale=2", Muon, {"optim.lr": 1e-2}),
        ("augment=none", Muon, {"augment.time_masks": 0}),
        ("augment.time_masks=2", Muon, {"augment.time_masks": 2}),
        ("loss.ctc_weight=0", Muon, {"loss.consistency_weight": 0}),
        ("model=tdnnf_small", Muon, {"model.subsampling": 4}),
        ("encoder=conformer_tiny", Muon, {"encoder.subsampling": 4}),
        ("decode=greedy", Muon, {"decode.copies": 1}),
        ("encoder=tdnnf_streaming", Muon, {"decode.copies": 1, "decode.beam": 16}),
    ],
)
def test_the_command_wins_over_the_rules(tmp_path, override, rule, expected):
    write_open_vocabulary(tmp_path / "data")
    settings = settings_of(tmp_path, "rnnt", override)
    values = flatten(settings.values)
    assert settings.optim.optimizer_class is rule
    assert {key: values[key] for key in expected} == expected


def test_a_number_of_pieces_keeps_pieces(tmp_path):
    draw = np.random.default_rng(0)
    syllables = [first + second for first in "bdgkm" for second in "aeiou"]
    words = ["".join(draw.choice(syllables, 3)) for _ in range(150)]
    write_folder(tmp_path / "data", words, each=10, length=4, word_seconds=0.5)
    assert settings_of(tmp_path, "rnnt").units.kind == "char"
    assert settings_of(tmp_path, "rnnt", "units.pieces=30").units.kind == "sentencepiece"


def test_a_word_order_keeps_the_ngram_over_words(tmp_path):
    write_open_vocabulary(tmp_path / "data")
    assert settings_of(tmp_path, "tdnn", "lm.order=3").lm.letter_order is None


@pytest.mark.parametrize(
    ("choice", "keys", "expected"),
    [
        ("optim: adam", "lm: {letter_order: null}", {"optim.lr": 3e-3, "lm.letter_order": None, "decode.copies": 3}),
        ("model: tdnnf_small", "tuned: {adam: 1e-3}", {"optim._target_": "asr.optim.Adam", "model.subsampling": 4}),
    ],
)
def test_a_users_own_recipe_wins_over_the_rules(tmp_path, choice, keys, expected):
    write_open_vocabulary(tmp_path / "data")
    (tmp_path / "conf").mkdir()
    recipe = f"# @package _global_\ndefaults: [/custom/rnnt, override /{choice}, _self_]\n{keys}\n"
    (tmp_path / "conf/mine.yaml").write_text(recipe)
    _, _, *places = command(tmp_path, "rnnt")
    values = flatten(compose("mine", places, [tmp_path / "conf"]).values)
    assert {key: values[key] for key in expected} == expected
    assert values["augment.time_masks"] == 20


def test_the_printed_values_are_the_chosen_ones_and_each_can_be_overridden(tmp_path, capsys):
    write_open_vocabulary(tmp_path / "data")
    chosen = settings_of(tmp_path, "tdnn").values
    printed = capsys.readouterr().err.partition("train.little_data=false all:\n")[2].splitlines()[0].split()
    pasted = settings_of(tmp_path, "tdnn", "train.little_data=false", *printed).values
    assert (pasted["optim"], pasted["augment"]) == (chosen["optim"], chosen["augment"])
    assert not any(word.startswith("optim.adam_for") for word in printed)  # which Adam would refuse


def test_a_stored_run_keeps_its_values(asr_command, tmp_path):
    write_open_vocabulary(tmp_path / "data")
    run = f"exp_dir={tmp_path / 'run'}"
    assert asr_command(*command(tmp_path, "rnnt", "--stop-stage=prepare"))[0] == 0
    assert asr_command("run", run, "decode.beam=4", "lm.letter_order=null", "--stop-stage=prepare")[0] == 0
    settings = compose(None, [run])
    assert (settings.decode.beam, settings.lm.letter_order, settings.decode.copies) == (4, None, 3)
    assert compose(None, [run, "optim.lr_scale=2"]).optim.optimizer_class is Muon
    status, _, err = asr_command("run", run, "train.little_data=false")
    assert status == 2 and "with its recipe custom/rnnt" in err


@pytest.mark.slow
def test_the_rules_do_not_reach_a_pretrained_run_when_it_goes_on(asr_command, tmp_path):
    write_open_vocabulary(tmp_path / "data")
    short = "train.max_steps=1", "--stop-stage=train"
    assert asr_command(*command(tmp_path, "rnnt", *TINY, *short, exp="source"))[0] == 0
    tuning = f"train.init_from={tmp_path / 'source'}", "train.pretrained=true", "train.little_data=true"
    first = settings_of(tmp_path, "rnnt", *tuning, short[0])
    assert asr_command(*command(tmp_path, "rnnt", *tuning, *short))[0] == 0
    again = settings_of(tmp_path, "rnnt", *tuning, short[0])
    assert (again.decode, again.lm) == (first.decode, first.lm)


def test_a_run_that_began_without_the_rules_goes_on_without_them(asr_command, tmp_path):
    write_open_vocabulary(tmp_path / "data")
    same = *TINY, "train.epochs=1"
    assert asr_command(*command(tmp_path, "rnnt", *same, "train.little_data=false", "--stop-stage=train"))[0] == 0
    settings = settings_of(tmp_path, "rnnt", *same)
    assert (settings.optim.optimizer_class, settings.decode.beam, settings.lm.letter_order) == (Adam, 4, None)


def test_a_transducer_keeps_its_letter_ngram_for_transcription(asr_command, tmp_path):
    write_open_vocabulary(tmp_path / "data")
    arguments = command(tmp_path, "rnnt", *TINY, "train.epochs=1")
    status, _, err = asr_command(*arguments)
    assert status == 0 and "lm.letter_order=5" in err, err
    status, _, err = asr_command(*arguments)
    assert status == 0 and "warning: keeping" not in err, err

    shutil.rmtree(tmp_path / "cache")
    clip = next((tmp_path / "data").rglob("*.wav"))

    def letters(*overrides):
        status, out, err = asr_command("transcribe", tmp_path / "run", clip, *overrides)
        assert status == 0, err
        return len(out)

    assert letters("decode.letter_bonus=50") > letters("decode.letter_bonus=-50")
    assert letters("lm.arpa=null", "decode.letter_bonus=50") == letters("lm.arpa=null", "decode.letter_bonus=-50")
    for key in "lm.letter_order", "lm.order":
        status, _, err = asr_command("transcribe", tmp_path / "run", clip, f"{key}=2")
        assert status == 2 and "--stage decode" in err and "'decode." not in err
    (tmp_path / "run/lang/lm/letters.ngrams").write_bytes(b"")
    status, _, err = asr_command("transcribe", tmp_path / "run", clip)
    assert status == 2 and "no whole copy of the n-gram of lm.letter_order" in err
