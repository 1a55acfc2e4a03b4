import shutil

import pytest
import torch
import yaml
from own_data import TINY, command, write_folder

from asr.cli import main
from asr.compose import compose
from asr.graphs.chain_lang import ChainLang
from asr.inference.copies import perturbed_copies
from asr.runs import RunFolder
from asr.stages import freezing, prepared_trainer
from asr.text.units import Units
from asr.training import checkpoints

pytestmark = pytest.mark.xdist_group("fine_tuning")
SHORT = "train.max_steps=4", "train.checkpoint_steps=2", "train.validate_epochs=100"
LETTERS = {"rnnt": ["units=char"], "tdnn": ["lang.lexicon=letters", "lang.min_count=4"]}


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sources")
    write_folder(folder / "data")
    for family, units in LETTERS.items():
        own = *TINY, *units, *SHORT, "features.num_mel_bins=24", "--stop-stage=train"
        assert main(command(folder, family, *own, exp=family)) == 0
    return folder


def weights(run, which="average"):
    return checkpoints.load(run / "checkpoints/final.pt")[which]


def start(sources, folder, family, words, *overrides):
    """The model before its first step, and the folder of its units."""
    write_folder(folder / "data", words)
    _, recipe, *given = command(folder, family, f"train.init_from={sources / family}", *overrides)
    return prepared_trainer(compose(recipe, given), torch.device("cpu")).model.state_dict()


def test_units_that_cover_the_text_are_kept_with_the_model_and_features(sources, tmp_path):
    found = start(sources, tmp_path, "rnnt", ["ONE", "TEN"])  # without g, and in another case
    torch.testing.assert_close(found, weights(sources / "rnnt"), rtol=0, atol=0)


@pytest.mark.slow
def test_a_transducer_keeps_the_rows_of_shared_units_in_a_new_language(sources, tmp_path):
    found, saved = start(sources, tmp_path, "rnnt", ["два", "go", "a"], "units=char"), weights(sources / "rnnt")
    old, new = (Units.load(path, "char").symbols for path in (sources / "rnnt/lang", *tmp_path.glob("cache/lang/*/")))
    assert set(old) & set(new) == {"<blk>", "<unk>", "▁", "g", "o"} and old.index("o") != new.index("o")
    for name, tensor in found.items():
        if name.startswith(("predictor.embedding", "joint.output", "ctc_output")):
            for row, symbol in enumerate(new):
                same = [old[place] for place, each in enumerate(saved[name]) if torch.equal(each, tensor[row])]
                assert same == [symbol] * (symbol in old)
        else:
            assert torch.equal(tensor, saved[name])


@pytest.mark.slow
def test_a_chain_model_keeps_the_pdfs_of_shared_phones(sources, tmp_path):
    found, saved = start(sources, tmp_path, "tdnn", ["два", "go", "two"], *LETTERS["tdnn"]), weights(sources / "tdnn")
    old, new = (ChainLang.load(path) for path in (sources / "tdnn/lang", *tmp_path.glob("cache/lang/*/")))

    def rows(lang, state, before, phone):
        pdf = lang.tree[lang.pronouncer.phones.index(before), lang.pronouncer.phones.index(phone)]
        return torch.cat([state[f"{head}.output.weight"][pdf : pdf + 2] for head in ("chain", "xent")])

    assert not torch.equal(rows(new, found, "g", "o"), rows(new, found, "w", "o"))
    for pair in ("g", "o"), ("w", "o"), ("t", "w"), ("<eps>", "<sil>"):
        assert torch.equal(rows(new, found, *pair), rows(old, saved, *pair))
    assert not torch.isin(rows(new, found, "д", "в"), saved["chain.output.weight"]).any()
    assert torch.equal(found["layers.0.affine.weight"], saved["layers.0.affine.weight"])


@pytest.mark.slow
@pytest.mark.parametrize(("family", "frozen"), [("rnnt", ("encoder",)), ("tdnn", ("input", "input_norm", "layers.0"))])
def test_frozen_layers_stay_and_a_resumed_run_needs_no_source(asr_command, sources, tmp_path, family, frozen):
    write_folder(tmp_path / "data", ["one", "go"])
    source, run = shutil.copytree(sources / family, tmp_path / "source"), tmp_path / "run"
    arguments = command(tmp_path, family, f"train.init_from={source}", f"train.freeze=[{','.join(frozen)}]", *SHORT)
    status, _, err = asr_command(*arguments)
    assert status == 0, err
    unbroken, saved = weights(run, "model"), weights(source)
    for name, tensor in unbroken.items():
        assert torch.equal(tensor, saved[name]) == name.startswith(tuple(f"{each}." for each in frozen)), name
    RunFolder(run).mark_unfinished()  # as if it was killed before its first step-*.pt
    for path in set((run / "checkpoints").iterdir()) - {run / "checkpoints/best.pt"}:
        path.unlink()
    assert asr_command(*arguments)[0] == 0
    torch.testing.assert_close(weights(run, "model"), unbroken, rtol=0, atol=0)
    shutil.rmtree(source)
    shutil.rmtree(tmp_path / "cache")
    for name in "final.pt", "step-000000004.pt":
        (run / "checkpoints" / name).unlink()
    status, _, err = asr_command(*arguments)
    assert status == 0 and "resuming after step 2" in err, err
    torch.testing.assert_close(weights(run, "model"), unbroken, rtol=0, atol=0)


@pytest.mark.slow
def test_a_small_model_may_ask_for_the_cache_and_resumes_with_it(asr_command, sources, tmp_path):
    caching = f"train.init_from={sources / 'rnnt'}", "train.freeze=encoder", "train.cache_frozen=true"
    arguments = command(sources, "rnnt", *caching, *SHORT, "--stop-stage=train", exp=tmp_path)
    status, _, err = asr_command(*arguments)
    assert status == 0 and "the frozen layers encode" in err and "augment.speed and" in err, err
    unbroken = weights(tmp_path)
    assert unbroken.keys() == weights(sources / "rnnt").keys()
    for name in "final.pt", "step-000000004.pt":
        (tmp_path / "checkpoints" / name).unlink()
    status, _, err = asr_command(*arguments)
    assert status == 0 and "resuming after step 2" in err and "the frozen layers encode" not in err, err
    torch.testing.assert_close(weights(tmp_path), unbroken, rtol=0, atol=0)


@pytest.mark.slow
def test_a_chain_model_with_the_cache_still_warps_copies_of_the_features(asr_command, sources, tmp_path, monkeypatch):
    sizes = "encoder.width=16", "encoder.bottleneck=8", "encoder.channels=2", "encoder.dilations=[1]"
    model = "model=chain", "encoder=tdnnf", *sizes, "features.num_mel_bins=24", *LETTERS["tdnn"], *SHORT
    assert asr_command(*command(sources, "tdnn", *model, "--stop-stage=train", exp=tmp_path / "source"))[0] == 0
    widths = []

    def recording_copies(features, count, warp):
        if count > 1:
            widths.append(features.values.shape[2])
        return perturbed_copies(features, count, warp)

    monkeypatch.setattr("asr.inference.copies.perturbed_copies", recording_copies)
    caching = f"train.init_from={tmp_path / 'source'}", "train.freeze=encoder", "train.cache_frozen=true"
    status, _, err = asr_command(*command(sources, "tdnn", *model, *caching, "decode.copies=3", exp=tmp_path / "run"))
    assert status == 0 and set(widths) == {24}, err


def test_the_source_needs_no_class_of_its_corpus_or_its_optimizer(sources, tmp_path):
    source = shutil.copytree(sources / "rnnt", tmp_path / "sources/rnnt")
    stored = yaml.safe_load((source / "config.yaml").read_text())
    stored["corpus"] = {"_target_": "my_lab.Tedlium", "release": 3}
    stored["optim"]["_target_"] = "my_lab.Lion"
    (source / "config.yaml").write_text(yaml.safe_dump(stored))
    torch.testing.assert_close(start(source.parent, tmp_path, "rnnt", ["one", "two"]), weights(source), rtol=0, atol=0)


def test_freezing_holds_the_statistics_of_torchs_own_batch_norm():
    model = torch.nn.Sequential(torch.nn.BatchNorm1d(3), torch.nn.BatchNorm1d(3))
    freezing.hold(model, freezing.matching(model, ["0"]))
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    model.train()(torch.randn(8, 3) + 5)
    moved = {name for name, tensor in model.state_dict().items() if not torch.equal(tensor, before[name])}
    assert moved == {"1.running_mean", "1.running_var", "1.num_batches_tracked"}


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("train.init_from=$/nowhere", "has no config.yaml"),
        ("train.init_from=$/tdnn", "such as custom/tdnn"),
        ("train.init_from=$/rnnt model.width=24", "do not fit this model"),
        ("train.init_from=$/rnnt train.freeze=encodr.subsampler.first", "Did you mean 'encoder.subsampler.first'"),
        ("train.init_from=$/rnnt train.freeze=[*]", "nothing could be learnt"),
        ("train.init_from=$/rnnt units=word train.freeze=joint", "would stay random"),
        ("train.freeze=encoder", "needs train.init_from"),
    ],
)
def test_wrong_settings(asr_command, sources, tmp_path, overrides, message):
    given = [word.replace("$", str(sources)) for word in overrides.split()]
    status, _, err = asr_command(*command(sources, "rnnt", *given, exp=tmp_path / "run"))
    assert status == 2 and message in err.splitlines()[-1], err
