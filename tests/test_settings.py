import re

import pytest
import yaml
from support import ROOT

from asr.compose import compose
from asr.families import family_of
from asr.settings import Settings

CHOICES = sorted(f"{path.parent.name}={path.stem}" for path in (ROOT / "conf").glob("*/*.yaml"))
RECIPES = sorted(str(path.relative_to(ROOT / "recipes").with_suffix("")) for path in (ROOT / "recipes").rglob("*.yaml"))
# Those for users' own data need some, and are in tests/stages/test_custom.py and
# tests/corpora/test_lhotse_recipes.py.
CHOICES = [choice for choice in CHOICES if not choice.endswith(("custom", "lhotse", "auto"))]
# MLPerf's recipes default to LAMB, with its values. The other learning rates are untuned there.
RECIPES = [recipe for recipe in RECIPES if not recipe.startswith(("librispeech/", "custom/"))]


@pytest.mark.slow
@pytest.mark.parametrize("choice", CHOICES)
def test_every_choice_composes_builds_and_survives_being_stored(choice):
    encoders = {"model=transducer": "tdnnf", "model=transducer_lstm": "tdnnf", "model=chain": "lstm"}
    needs = [f"encoder={encoders[choice]}"] if choice in encoders else []
    recipe = "an4/tdnn" if re.search("=chain|lfmmi|=graph", choice) else "demo"
    settings = compose("an4/ctc" if choice.endswith("=ctc") else recipe, [choice, *needs])
    model = settings.model.build(settings.features.num_mel_bins, 10, 5)
    assert settings.optim.build(model.named_parameters()).layer_names
    assert Settings.parse(yaml.safe_load(yaml.safe_dump(settings.values))) == settings


@pytest.mark.slow
@pytest.mark.parametrize("recipe", RECIPES)
def test_every_recipe_has_a_learning_rate_for_each_optimizer_and_defaults_to_adam(recipe):
    base, own = (yaml.safe_load((ROOT / f"{name}.yaml").read_text()) for name in ("conf/base", f"recipes/{recipe}"))
    tuned = base["tuned"] | own.get("tuned", {})
    for name in "adam", "lamb", "muon", "scaled_adam", "natural_gradient", "max_change":
        key = "max_change_lr" if name == "max_change" else name
        assert compose(recipe, [f"optim={name}"]).optim.arguments["lr"] == float(tuned[key])
    if not any("override /optim" in entry for entry in own["defaults"]):
        assert compose(recipe).optim.optimizer_class.__name__ == "Adam"


def test_a_weight_decay_that_suits_muon_does_not_reach_sgd():
    assert compose("mini_librispeech/chain").optim.arguments["weight_decay"] == 0.3
    assert compose("mini_librispeech/chain", ["optim=max_change"]).optim.arguments["weight_decay"] == 1e-3


def test_mlperfs_values_for_lamb_hold_with_lamb_alone():
    default, chosen = (compose("librispeech/rnnt", choice).optim for choice in ([], ["optim=lamb"]))
    assert default == chosen and (default.arguments["eps"], default.arguments["max_grad_norm"]) == (1e-9, 1.0)
    assert compose("librispeech/rnnt", ["optim=adam"]).optim.arguments == compose("an4/rnnt").optim.arguments | {
        "lr": 3e-3
    }
    assert compose("librispeech/rnnt_6144", ["optim=max_change"]).optim.loss_per == "utterance"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("optim.lrr=1", "no setting 'optim.lrr'. Did you mean 'optim.lr'"),
        ("+optim.lrr=1", "Did you mean 'optim.lr'"),
        ("lr=1", "Did you mean 'optim.lr'"),
        ("trian.epochs=1", "Did you mean 'train'"),
        ("train.lr=1", "Did you mean 'optim.lr'"),
        ("model.dilations.x=3", "Give a list as a whole"),
        ("~optim", "a group cannot be removed"),
        ("optim.groups.a.match=zzz", "fits no parameter"),
        ("epochs=1", "Did you mean 'train.epochs'"),
        ("optim.momentum=0.9", "no setting 'optim.momentum'"),
        ("optim=lamp", "Did you mean 'lamb'"),
        ("an4/rnt", "Did you mean 'an4/rnnt'"),
        ("optim.lr=abc", "optim.lr=abc is not allowed: it must be a number"),
        ("optim.lr=nan", "optim.lr=nan is not allowed"),
        ("optim.lr=-1", "optim.lr=-1.0 is not allowed: it must be at least 0"),
        ("optim.lr=1,2", "gives several values"),
        ("optim.betas=[0.9,1]", "optim.betas=.* below 1"),
        ("optim.betas=0.9", "must be a list"),
        ("optim=max_change optim.max_change=0", "optim.max_change=0.0 .* inf turns it off"),
        ("optim=nnet3 optim.groups.output.max_change_per_layer=0", "optim.groups.output.max_change_per_layer=0"),
        ("optim.groups.x.lr=1", "optim.groups.x.match is missing"),
        ("optim._target_=torch.optim.Nope", "cannot be imported"),
        ("model._target_=pathlib.Path", "not a class for model"),
        ("train.epochs=1.5", "must be a whole number"),
        ("train.epochs=0", "train.epochs=0 .* at least 1"),
        ("train.epochs=true", "must be a whole number"),
        ("train.epochs=", "has no value"),
        ("train.pass_cells=0", "train.pass_cells=0.0 .* above 0"),
        ("log.mlperf=yes", "true, false or auto"),
        ("train=3", "train is a section"),
        ("features.num_mel_bins=400", "features.num_mel_bins=400 .* empty"),
        ("augment.speed=2", "augment.speed=2.0 .* at most 0.5"),
        ("model.dilations=[1,0]", "model.dilations="),
        ("schedule.warmup=2", "schedule.warmup=2.0"),
        ("decode.method=bean", "Did you mean 'beam'"),
        ("device=gpu", "one of auto, cpu, cuda"),
        ("seed=${nothing}", "nothing"),
        ("seed=(1", "cannot be read"),
        ("corpus.url=file:///etc", "http or https"),
        ("an4/tdnn loss=rnnt", "model is for a chain model, loss is for a transducer"),
        ("an4/tdnn decode=beam", "decode is for a transducer"),
        ("an4/tdnn decode.lm_weights=[]", "one or more numbers"),
        ("an4/tdnn lang.phone_order=5", "lang.phone_order=5 .* at most 4"),
        ("an4/tdnn lm.arpa=a lm.text=b", "null when lm.arpa is set"),
        ("model=transducer", "a head without an encoder. Add one, such as encoder=tdnnf"),
        ("model=tdnnf_small encoder=lstm", "has its own encoder built in.* use model=transducer"),
        ("encoder=lstm model.width=8", "Did you mean 'encoder.width'"),
        ("encoder=lstm loss._target_=pathlib.Path", "not a class for loss"),
        ("encoder.width=8", "encoder._target_ has no value: choose one with encoder=NAME"),
        ("model=transducer encoder=tdnnf encoder.widht=8", "Did you mean 'encoder.width'"),
        ("model=transducer encoder=lstm parallel=tp", "cannot split an LSTM"),
        ("features._target_=pathlib.Path", "not a class for features"),
        ("optim.groups.a.match=additive_joint.*", "fits no parameter"),
        ("loss.prune_range=5", "needs backend=k2"),
        ("demo epochs", "'epochs' is not KEY=VALUE"),
        ("--stage trian", "Did you mean 'train'"),
        ("--stage 5 --stop-stage 2", "comes after"),
        ("--stages 5", "unrecognized arguments"),
    ],
)
def test_wrong_input_fails_with_one_message_before_any_work(asr_command, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    status, out, err = asr_command("run", *arguments.split())
    lines = [line for line in err.splitlines() if "takes its place around the chosen encoder" not in line]
    assert (status, out, len(lines)) == (2, "", 1) and re.search(message, lines[0]), err
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("text", ["données (v2)/lr=1", "a,b #c", "~/it's", "1e3", "${seed}", "x\\${y}\\"])
def test_paths_need_no_quoting(text):
    settings = compose("demo", [f"exp_dir={text}", f"cache_dir={text}", f"corpus.root={text}"])
    assert settings.exp_dir == settings.cache_dir == settings.corpus.root == text


def test_an_override_without_effect_gets_a_warning(capsys):
    compose("an4/rnnt", ["train.batch_seconds=5", "decode.beam=9"])
    assert capsys.readouterr().err == "warning: train.batch_seconds has no effect unless train.global_batch=null\n"


@pytest.mark.parametrize(
    ("recipe", "read", "unread"),
    [
        ("an4/rnnt", "decode.blank_penalty=1", "decode.graph_beam=9"),
        ("an4/tdnn", "decode.phone_penalty=1", "decode.blank_penalty=1"),
        ("an4/ctc", "decode.graph_beam=9", "decode.phone_penalty=1"),
    ],
)
def test_only_the_decode_key_of_another_family_gets_a_warning(recipe, read, unread, capsys):
    compose(recipe, [read, unread])
    [warning] = capsys.readouterr().err.splitlines()
    assert warning.startswith(f"warning: {unread.partition('=')[0]} has no effect on a ")


@pytest.mark.parametrize(
    ("recipe", "more", "head"),
    [
        ("demo", [], "transducer"),
        ("an4/tdnn", [], "chain"),
        ("demo", ["loss=lfmmi", "decode=graph"], "chain"),
        ("librispeech/rnnt_1024", [], "transducer"),  # which sets a key of its own model
    ],
)
def test_choosing_an_encoder_brings_the_head_of_the_runs_family(recipe, more, head, capsys):
    implied = compose(recipe, ["encoder=lstm", *more])
    assert f"model={head} takes its place" in capsys.readouterr().err and "model=" not in implied.exp_dir
    spelt_out = compose(recipe, ["encoder=lstm", f"model={head}", *more])
    assert implied.in_folder("run") == spelt_out.in_folder("run")


def test_a_parameter_group_may_match_the_module_that_the_pruned_loss_adds():
    pruned = ["backend=k2", "loss.prune_range=5", "optim.groups.a.match=additive_joint.*", "optim.groups.a.lr=0.5"]
    settings = compose("demo", pruned)
    optimizer = settings.optim.build(family_of(settings).build_model(10, 10).named_parameters())
    (group,) = [group for group in optimizer.param_groups if group["lr"] == 0.5]
    assert {name.partition(".")[0] for name in group["param_names"]} == {"additive_joint"}


def test_hydras_own_quoting_works_too():
    assert compose("demo", ["seed=4", "exp_dir='é (1)/s=${seed}'"]).exp_dir == "é (1)/s=4"


def test_the_default_folder_is_named_after_the_training_overrides_alone():
    others = "device=cpu parallel=single train.workers=2 log.flush_steps=3 decode=beam cache_dir=x corpus.root=y"
    assert compose("demo", others.split()).exp_dir == "exp/demo/default"
    name = "exp/an4/rnnt/optim=lamb,optim.lr=0.001,seed=2"
    assert compose("an4/rnnt", ["seed=2", "optim.lr=1e-3", "optim=lamb", *others.split()]).exp_dir == name
    odd = [compose("demo", [f"corpus.train={part}"]).exp_dir for part in ("../a", ".. a", "é" * 200, "é" * 201)]
    assert len(set(odd)) == 4 and all(name.count("/") == 2 and len(name.encode()) < 140 for name in odd)


def test_the_stored_settings_include_bounds_that_are_only_defaults(asr_command):
    status, out, _ = asr_command("run", "optim=lamb", "--show", "~optim.max_grad_norm", "optim.ratio_max=10")
    optim = yaml.safe_load(out)["optim"]
    assert (status, optim["max_grad_norm"], optim["max_change"], optim["ratio_max"]) == (0, 1.0, float("inf"), 10.0)


def test_the_nnet3_preset_gives_output_layers_their_own_cap_and_l2():
    settings = compose("demo", ["optim=nnet3"])
    usual, output = settings.optim.build(settings.model.build(80, 10, 5).named_parameters()).param_groups
    assert (usual["max_change_per_layer"], output["max_change_per_layer"], output["max_change"]) == (0.75, 1.5, 2.0)
    assert (usual["l2"], output["l2"]) == (0.01, 0.005)
    assert {name.rpartition(".")[0] for name in output["param_names"]} == {"joint.output", "ctc_output"}
