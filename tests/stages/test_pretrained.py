import random
import shutil
from collections import Counter

import jobs
import pytest
import torch
from own_data import command, write_folder
from parakeet_support import imported_parakeet
from processes import on_ranks
from support import scalars, write_tone_corpus

from asr.compose import compose
from asr.data.batch import Padded
from asr.errors import UserError
from asr.families.profile import Profile, Sampled
from asr.families.trained import TrainedRun
from asr.families.transducer_lang import choose_units
from asr.runs import RunFolder
from asr.stages import prepared_trainer

pytestmark = pytest.mark.xdist_group("pretrained")
SHORT = "train.max_steps=4", "train.checkpoint_steps=2", "train.validate_epochs=100", "train.precision=float32"


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pretrained")
    imported_parakeet(folder, layers=4)
    write_folder(folder / "data", ["ONE", "TWO", "GO"], each=2)
    write_folder(folder / "cyrillic", ["один", "два"], each=2)
    write_folder(folder / "old_domain", ["Go", "one"], speakers=1, each=3, length=3)
    return folder


def tuning(home, *overrides, source="imported", **places):
    return command(home, "rnnt", f"train.init_from={home / source}", *overrides, **places)


def settings_of(home, *overrides, **places):
    _, recipe, *given = tuning(home, *overrides, **places)
    return compose(recipe, given)


def source_weights(home):
    source = RunFolder(home / "imported")
    return source.read_weights(source.model)


def test_a_pretrained_model_gets_its_own_values_whatever_the_recipes_are(home, tmp_path, capsys):
    (tmp_path / "mine.yaml").write_text(
        "# @package _global_\ndefaults: [/custom/rnnt, override /optim: muon, override /schedule: eden, _self_]\n"
    )
    usual = settings_of(home)
    assert f"optim.lr={usual.optim.arguments['lr']}" in capsys.readouterr().err
    mine = compose("mine", tuning(home)[2:], [tmp_path])
    assert mine.values | {"recipe": usual.recipe} == usual.values
    assert (usual.units.kind, usual.corpus.case, usual.loss.ctc_weight) == ("pretrained", "lower", 0)
    assert (usual.train.tune_layers, usual.train.cache_frozen, usual.augment.speed) == (0, True, 0)
    as_recipe = settings_of(home, "train.pretrained=false")
    assert as_recipe.train.tune_layers is None and as_recipe.optim.arguments["lr"] > usual.optim.arguments["lr"]


def test_the_custom_recipe_tunes_on_a_published_corpus(home):
    sizes = [f"train.{key}=9" for key in ("epochs", "batch_seconds", "validate_epochs", "max_seconds", "workers")]
    choices = "corpus=an4", "units=char", "features.train_from=cache"
    settings = compose("custom/rnnt", [*choices, *sizes, f"train.init_from={home / 'imported'}"])
    assert settings.train.pretrained and not settings.train.little_data


def test_what_the_command_names_wins_and_the_rest_follows_it(home):
    usual_rate = settings_of(home).optim.arguments["lr"]
    top = settings_of(home, "train.tune_layers=1", "optim.lr_scale=2", "train.epochs=7", "optim.max_change=0.1")
    assert (top.train.cache_frozen, top.train.epochs, top.optim.arguments["max_change"]) == (True, 7, 0.1)
    assert top.optim.groups["encoder"]["lr"] < top.optim.arguments["lr"] == 2 * usual_rate
    whole = settings_of(home, "train.tune_layers=all", "optim=lamb", "optim.groups.encoder.lr=1e-6")
    assert whole.train.activation_checkpointing and not whole.train.cache_frozen and whole.augment.speed
    assert (whole.optim.optimizer_class.__name__, whole.optim.groups["encoder"]["lr"]) == ("Lamb", 1e-6)
    assert settings_of(home, "train.freeze=encoder").train.cache_frozen
    assert not settings_of(home, "augment.speed=0.1").train.cache_frozen
    assert not settings_of(home, "loss.ctc_weight=1", "loss.intermediate_weight=0.3").train.cache_frozen


def test_new_units_get_a_new_head_and_a_few_stray_characters_do_not(home, tmp_path):
    new = settings_of(home, "model.predictor_masking=0.3", data="cyrillic")
    assert new.units.kind != "pretrained" and new.model.predictor_masking == 0.3 and new.train.tune_layers > 0
    letters = "abcdefghijklmno"
    write_folder(tmp_path / "stray", [first + second for first in letters for second in letters], each=2, length=9)
    for path in tmp_path.glob("stray/*/*-0.txt"):
        path.write_text("señor " + path.read_text(), encoding="utf-8")
    assert settings_of(home, data=tmp_path / "stray").units.kind == "pretrained"


def test_a_fast_script_without_spaces_gets_units_that_fit_the_long_frames(home):
    draw = random.Random(0)
    syllables = ["".join(draw.choices("กขคงจชซดตทนบปพมยรลวสหอ", k=4)) for _ in range(30)]
    texts = ["".join(draw.choices(syllables, k=10)) for _ in range(200)]
    settings = RunFolder(home / "imported").read_model_settings()
    for seconds, kind in (3.0, "sentencepiece"), (9.0, "char"):
        profile = Profile([seconds] * len(texts), 0, Counter(texts), [Sampled(text, seconds) for text in texts])
        assert choose_units(settings, profile, str, None).kind == kind


def test_a_large_model_that_spells_the_text_but_gets_it_wrong_gets_new_units(home, monkeypatch, capsys):
    monkeypatch.setattr("asr.stages.pretrained._LARGE", 1)
    assert settings_of(home).units.kind != "pretrained" and "the language is new to it" in capsys.readouterr().err
    monkeypatch.setattr("asr.stages.listening._transcripts", lambda _, __, sample, ___: [f"{x.text}." for x in sample])
    assert settings_of(home).units.kind == "pretrained"


@pytest.mark.parametrize("layers", [0, 3])
def test_the_cache_gives_what_the_whole_encoder_does_and_frozen_weights_exist_once(home, layers):
    def trainer_with(*overrides):
        settings = settings_of(home, f"train.tune_layers={layers}", *SHORT, *overrides, exp=f"{layers}{len(overrides)}")
        return prepared_trainer(settings, torch.device("cpu"))

    def encoded(trainer):
        inputs = trainer.dataset[[0, 3, 5]].inputs
        return Padded(*trainer.average.model.encode(inputs.values, inputs.lengths)[:2])

    cached = trainer_with()
    found, expected = encoded(cached), encoded(trainer_with("train.cache_frozen=false"))
    torch.testing.assert_close(vars(found), vars(expected), atol=1e-4, rtol=1e-4)
    optimized = {param for group in cached.optimizer.param_groups for param in group["params"]}
    learning = tuple(f"encoder.layers.{number}." for number in range(4 - layers, 4))
    for (name, param), average in zip(cached.model.named_parameters(), cached.average.model.parameters(), strict=True):
        is_frozen = name.startswith("encoder.") and not name.startswith(learning)
        assert (param is average) == (param not in optimized) == is_frozen, name


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("train.tune_layers=5", "the encoder has 4 layers"),
        ("train.tune_layers=top", "a number of layers, or all"),
        ("train.tune_layers=all train.cache_frozen=true", "nothing to cache"),
        ("train.validate_on=$/nowhere", "train.validate_on: the set 'nowhere' cannot be used"),
        ("train.validate_on=[$/data,$/other/data.tsv]", "would share the name 'data'"),
    ],
)
def test_wrong_settings(home, tmp_path, overrides, message):
    with pytest.raises(UserError, match=message):
        settings = settings_of(home, *overrides.replace("$", str(home)).split(), exp=tmp_path / "run")
        prepared_trainer(settings, torch.device("cpu"))


@pytest.mark.slow
def test_a_whole_run_shares_its_frozen_weights_shows_forgetting_and_resumes(asr_command, home, tmp_path, monkeypatch):
    monkeypatch.setattr("asr.runs.frozen_weights.FEWEST_BYTES", 1)
    source = shutil.copytree(home / "imported", tmp_path / "source")
    options = *SHORT, "train.tune_layers=1", f"train.validate_on={home / 'old_domain'}", f"cache_dir={tmp_path}/cache"

    def train(seed, *more):
        words = tuning(home, f"seed={seed}", *more, source=source, exp=tmp_path / f"runs/{seed}")
        status, _, err = asr_command(*(word for word in words if "cache_dir" not in word), *options)
        assert status == 0, err
        return RunFolder(tmp_path / f"runs/{seed}"), err

    run, err = train(1)
    other, other_err = train(2)
    assert err.count("the frozen layers encode") == 4 and "the frozen layers encode" not in other_err
    assert run.frozen_files()[0].samefile(*other.frozen_files()) and run.origin() == RunFolder(source).origin()
    assert [step for step, _ in scalars(run.path)["further/old_domain/wer"]] == [0, 4]

    unbroken, before = run.read_weights(run.model), source_weights(home)
    changed = {name for name in before if not torch.equal(unbroken[name], before[name])}
    learning = ("encoder.layers.3.", "to_joint", "predictor", "joint")
    assert changed == {name for name in before if name.startswith(learning) and ".running_" not in name}
    assert all(name in changed or ".running_" in name for name in run.read_checkpoint(run.model)["average"])

    shutil.rmtree(source)
    shutil.rmtree(tmp_path / "cache")
    with pytest.raises(AssertionError, match=r"optim\.lr"):  # the command is refused
        train(1, "optim.lr_scale=2")
    for name in "final.pt", "step-000000004.pt":
        (run.checkpoints / name).unlink()
    _, err = train(1)
    assert "resuming after step 2" in err and "keeping optim" not in err
    torch.testing.assert_close(run.read_weights(run.model), unbroken, rtol=0, atol=0)

    assert asr_command("average", run.path, "--last", 2)[0] == 0
    assert asr_command("eval", run.path, "test", "--out", tmp_path / "eval")[0] == 0
    assert next(tmp_path.glob("eval/**/hyp.txt")).read_text() == (run.decodings / "test/hyp.txt").read_text()
    TrainedRun(run.path, ["decode.checkpoint=average"]).load()
    run.frozen_files()[0].unlink()
    with pytest.raises(UserError, match="holds the frozen weights"):
        TrainedRun(run.path).load()


@pytest.mark.slow
def test_two_sharded_ranks_resume_what_one_process_began(asr_command, home, tmp_path, monkeypatch):
    monkeypatch.setattr("asr.runs.frozen_weights.FEWEST_BYTES", 1)
    options = "train.tune_layers=1", "train.rank_invariant=true", "train.global_batch=4", "--stop-stage=train"
    words = tuning(home, *SHORT, f"train.validate_on={home / 'old_domain'}", *options, exp=tmp_path)
    assert asr_command(*words)[0] == 0
    run = RunFolder(tmp_path)
    alone = run.read_weights(run.model)
    for name in "final.pt", "step-000000004.pt":
        (run.checkpoints / name).unlink()
    statuses, err = on_ranks(2, jobs.commands_storing_frozen_weights_apart, [*words[:2], "parallel=fsdp", *words[2:]])
    assert statuses == [[0], [0]] and "resuming after step 2" in err, err
    torch.testing.assert_close(run.read_weights(run.model), alone, atol=1e-4, rtol=1e-4)


@pytest.mark.slow
def test_a_ctc_model_is_tuned_on_a_published_corpus(asr_command, tmp_path):
    source = imported_parakeet(tmp_path, "ctc")
    write_tone_corpus(tmp_path / "corpus")
    places = f"corpus.root={tmp_path}/corpus", f"cache_dir={tmp_path}/cache", f"exp_dir={tmp_path}/run"
    options = f"train.init_from={source}", "train.tune_layers=1", "decode=greedy", *SHORT
    status, _, err = asr_command("run", "an4/ctc", *places, *options)
    assert status == 0 and "the frozen layers encode" in err, err


@pytest.mark.slow
def test_a_ctc_model_that_loses_layers_to_a_new_alphabet_gets_a_new_head(asr_command, home, tmp_path, monkeypatch):
    monkeypatch.setattr("asr.stages.pretrained._LARGE", 1)
    options = f"train.init_from={imported_parakeet(tmp_path, 'ctc', layers=4)}", "model=ctc", "loss=ctc", *SHORT
    words = command(home, "conformer", *options, "decode=greedy", data="cyrillic", exp=tmp_path / "run")
    status, _, err = asr_command(*words)
    assert status == 0 and "the frozen layers encode" in err and "only the encoder is taken" in err, err


@pytest.mark.slow
def test_other_weights_get_another_entry_in_the_cache(home, tmp_path):
    imported_parakeet(tmp_path, layers=4, seed=1)
    first, second = (
        prepared_trainer(settings_of(home, *SHORT, source=source, exp=tmp_path / name), torch.device("cpu"))
        for name, source in (("first", "imported"), ("second", tmp_path / "imported"))
    )
    assert not torch.allclose(first.dataset.read(0), second.dataset.read(0), atol=0.1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("data", "overrides"), [("cyrillic", ()), ("data", ("train.tune_layers=all", "train.precision=bf16"))]
)
def test_a_new_alphabet_and_all_layers_train(asr_command, home, tmp_path, data, overrides):
    status, _, err = asr_command(*tuning(home, *SHORT[:3], *overrides, data=data, exp=tmp_path / "run"))
    assert status == 0, err
    found, before = TrainedRun(tmp_path / "run").load().model.state_dict(), source_weights(home)
    lowest, higher = (f"encoder.layers.{number}.attention.key.weight" for number in (0, 3))
    assert torch.equal(found[lowest], before[lowest]) == (data == "cyrillic")
    assert 0 < (found[higher] - before[higher]).abs().max() < 0.01
