"""Every layout, on real ranks, against one process."""

import json
import re

import jobs
import pytest
import torch
from processes import on_ranks
from support import scalars, tone_chain_recipe, tone_conformer_recipe, tone_recipe, write_tone_corpus

from asr.training import checkpoints

pytestmark = pytest.mark.slow
OPTIMIZERS = "adam", "lamb", "max_change"
LAYOUTS = "single", "ddp", "fsdp", "tp", "hybrid"
INVARIANT = "train.rank_invariant=true", "train.max_steps=5", "--stop-stage", "train"
TINY_LSTM = "model.width=7 model.predictor_width=8 model.joint_width=8 units.pieces=9 decode.max_symbols=2"


def run_on(ranks, *calls):
    statuses, err = on_ranks(ranks, jobs.commands, *calls)
    assert statuses == [[0] * len(calls)] * ranks, err
    return err


def assert_same_steps(found, expected):
    found, expected = scalars(found), scalars(expected)
    for tag in "grad/norm", "change/proposed", "train/loss", "change/constraint":
        (first, *later), (wanted, *wanted_later) = ([value for _, value in each[tag]] for each in (found, expected))
        assert first == pytest.approx(wanted, rel=1e-4), tag
        assert later == pytest.approx(wanted_later, rel=0.02) and len(later) == 4, tag
    assert found["train/samples"] == expected["train/samples"]


def info(folder):
    return json.loads((folder / "run.json").read_text())


def final(folder):
    return checkpoints.load(folder / "checkpoints/final.pt")


@pytest.fixture(scope="module")
def demo(tmp_path_factory):
    home = tmp_path_factory.mktemp("demo")

    def arguments(name, optim, *more):
        return ["run", f"cache_dir={home}/cache", f"exp_dir={home}/{name}-{optim}", f"optim={optim}", *INVARIANT, *more]

    assert jobs.commands(*(arguments("single", optim) for optim in OPTIMIZERS)) == [0, 0, 0]
    return home, arguments


@pytest.mark.xdist_group("layouts")
@pytest.mark.parametrize(("layout", "ranks"), [("single", 1), ("ddp", 2), ("fsdp", 2), ("tp", 2), ("hybrid", 4)])
def test_five_steps_of_the_demo_are_the_same_in_every_layout(demo, layout, ranks):
    home, arguments = demo
    runs = {f"{layout}-{optim}": arguments(layout, optim, f"parallel={layout}") for optim in OPTIMIZERS if ranks > 1}
    for optim in OPTIMIZERS if ranks == 1 else OPTIMIZERS[2:]:
        runs[f"{layout}_accumulating-{optim}"] = arguments(
            f"{layout}_accumulating", optim, f"parallel={layout}", "train.pass_utterances=2"
        )
    err = run_on(ranks, *runs.values())
    for name in runs:
        assert_same_steps(home / name, home / f"single-{name.partition('-')[2]}")
        share = info(home / name)["sharded_share"]
        assert info(home / name)["ranks"] == ranks
        assert {"tp": 0.5 <= share < 1, "fsdp": share == 1, "hybrid": share == 1}.get(layout, share == 0)
    assert ranks == 1 or err.count(f"{share:.1%} of the parameters are sharded") == len(runs)


@pytest.mark.parametrize(("layouts", "ranks"), [(("ddp", "fsdp", "tp"), 3), (("hybrid",), 4)])
def test_a_chain_model_with_odd_widths_and_ranks_left_without_utterances(tmp_path, layouts, ranks):
    write_tone_corpus(tmp_path / "corpus")
    odd = "model.width=15", "model.bottleneck=5", "model.head_bottleneck=7", "optim=lamb", *INVARIANT
    odd += "train.global_batch=19", "train.pass_utterances=3", "train.epochs=3"  # each second batch is one utterance
    assert jobs.command(tone_chain_recipe(tmp_path, *odd, exp="single")) == 0
    run_on(ranks, *(tone_chain_recipe(tmp_path, *odd, f"parallel={layout}", exp=layout) for layout in layouts))
    for layout in layouts:
        assert_same_steps(tmp_path / layout, tmp_path / "single")
        torch.testing.assert_close(final(tmp_path / layout), final(tmp_path / "single"), rtol=1e-3, atol=1e-4)
        assert layout == "ddp" or info(tmp_path / layout)["sharded_share"] >= 0.5


def test_a_conformer_takes_the_same_steps_sharded_and_with_split_layers(tmp_path):
    write_tone_corpus(tmp_path / "corpus")
    # Adam would make whole steps of the gradients that are only rounding noise, such as that of the keys' bias.
    common = "encoder.positions=transformer_xl", "encoder.bias=true", "optim=max_change", *INVARIANT
    layouts = "fsdp", "tp"
    assert jobs.command(tone_conformer_recipe(tmp_path, *common, exp="single")) == 0
    run_on(2, *(tone_conformer_recipe(tmp_path, *common, f"parallel={layout}", exp=layout) for layout in layouts))
    for layout in layouts:
        torch.testing.assert_close(final(tmp_path / layout), final(tmp_path / "single"), rtol=1e-3, atol=1e-4)
        assert info(tmp_path / layout)["sharded_share"] >= 0.5


def test_the_lstm_model_shards_but_refuses_to_split_layers(asr_command, tmp_path):
    write_tone_corpus(tmp_path / "corpus")

    def arguments(layout):
        places = f"corpus.root={tmp_path}/corpus", f"cache_dir={tmp_path}/cache", f"exp_dir={tmp_path / layout}"
        small = "corpus=an4", *TINY_LSTM.split(), "train.global_batch=4", "train.workers=0", "log.mlperf=false"
        return ["run", "librispeech/rnnt", *places, *small, *INVARIANT, f"parallel={layout}"]

    jobs.command(arguments("single"))
    run_on(2, arguments("ddp"), arguments("fsdp"))
    for layout in "ddp", "fsdp":
        assert_same_steps(tmp_path / layout, tmp_path / "single")
    for layout in "tp", "hybrid":
        status, _, err = asr_command(*arguments(layout))
        assert status == 2 and "Use parallel=fsdp" in err


@pytest.mark.parametrize("utterances", [7, 1])
def test_two_ranks_score_each_dev_utterance_once(tmp_path, utterances):
    listing = write_tone_corpus(tmp_path / "corpus") / "etc/an4_train.transcription"
    # The test part serves as dev: the first few training utterances, all with one word too many.
    lines = [line.replace("<s>", "<s> GO") for line in listing.read_text().splitlines(True)[:utterances]]
    listing.with_name("an4_test.transcription").write_text("".join(lines))
    common = "corpus.dev=test", "train.rank_invariant=true", "train.epochs=12", "optim.lr=0.02", "decode=greedy"
    assert jobs.command(tone_recipe(tmp_path, *common, exp="single")) == 0
    run_on(2, tone_recipe(tmp_path, *common, "parallel=ddp"))
    found, expected = scalars(tmp_path / "run"), scalars(tmp_path / "single")
    assert found["dev/wer"] == expected["dev/wer"] and 0 < found["dev/wer"][-1][1] < 100
    torch.testing.assert_close(torch.tensor(found["dev/loss"]), torch.tensor(expected["dev/loss"]), rtol=0.02, atol=0)
    scored = json.loads((tmp_path / "run/results.json").read_text())["dev"]
    assert scored["utterances"] == utterances and scored["wer"] == pytest.approx(found["dev/wer"][-1][1], abs=0.01)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_each_layout_runs_on_one_rank(tmp_path, device):
    """On a GPU that is NCCL, with the Triton kernels on DTensors' parts."""
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("there is no GPU")
    write_tone_corpus(tmp_path / "corpus")
    common = *INVARIANT, f"device={device}", "optim=lamb", "train.precision=float32"
    run_on(1, *(tone_chain_recipe(tmp_path, *common, f"parallel={layout}", exp=layout) for layout in LAYOUTS))
    for layout in LAYOUTS[1:]:
        assert_same_steps(tmp_path / layout, tmp_path / "single")
        assert (info(tmp_path / layout)["layout"], info(tmp_path / layout)["sharded_share"]) == (layout, 0)


def stopping_before(step):
    return "asr.training.trainer.Trainer.step", [step], jobs.interrupt


def test_a_checkpoint_opens_in_every_other_layout(tmp_path):
    write_tone_corpus(tmp_path / "corpus")
    common = *INVARIANT, "optim=lamb", "train.checkpoint_steps=1"
    jobs.command(tone_recipe(tmp_path, *common, exp="unbroken"))
    one_step = {name: (tone_recipe(tmp_path, *common, f"parallel={name}"), stopping_before(2)) for name in LAYOUTS}
    assert jobs.command(*one_step["single"]) == 1
    on_ranks(4, jobs.commands, one_step["hybrid"])
    on_ranks(2, jobs.commands, one_step["tp"], one_step["fsdp"])
    assert jobs.command(tone_recipe(tmp_path, *common)) == 0
    resumed = [(start["step"], start["layout"], start["ranks"]) for start in info(tmp_path / "run")["resumed"]]
    assert resumed == [(1, "hybrid", 4), (2, "tp", 2), (3, "fsdp", 2), (4, "single", 1)]
    torch.testing.assert_close(final(tmp_path / "run"), final(tmp_path / "unbroken"), rtol=1e-3, atol=1e-4)


def test_a_kernel_gets_real_memory_from_a_split_layer_even_for_an_empty_transcript(tmp_path):
    listing = write_tone_corpus(tmp_path / "corpus") / "etc/an4_train.transcription"
    listing.write_text(re.sub(r"<s>.*</s> \(an0", "<s> </s> (an0", listing.read_text()))
    words = tone_recipe(tmp_path, "parallel=tp", "train.epochs=1", "train.pass_utterances=1", "--stop-stage", "train")
    run_on(2, (words, ("asr.ops.joint_rnnt.cpu.loss", range(999), jobs.require_memory)))


def test_ranks_resume_and_extend_a_run_bit_for_bit(tmp_path):
    write_tone_corpus(tmp_path / "corpus")
    calls = []
    for layout in "ddp", "fsdp", "tp":
        common = f"parallel={layout}", "train.checkpoint_steps=3", "train.max_steps=6", "--stop-stage", "train"
        broken = tone_recipe(tmp_path, *common, exp=layout)
        calls += [tone_recipe(tmp_path, *common, exp=f"{layout}-unbroken"), (broken, stopping_before(5)), broken]
    constant = "parallel=fsdp", "schedule=constant", "loss.ramp=0", "--stop-stage", "train"
    for steps, folder in (1, "extended"), (2, "extended"), (2, "extended-unbroken"):
        calls.append(tone_recipe(tmp_path, f"train.max_steps={steps}", *constant, exp=folder))
    statuses, err = on_ranks(3, jobs.commands, *calls)
    assert statuses == [[0, 1, 0] * 3 + [0, 0, 0]] * 3 and err.count("resuming after step 3") == 3, err
    assert err.count("extending the run from 1 to 2 steps") == 1
    torch.testing.assert_close(final(tmp_path / "extended"), final(tmp_path / "extended-unbroken"), rtol=0, atol=0)
    for layout in "ddp", "fsdp", "tp":
        torch.testing.assert_close(final(tmp_path / layout), final(tmp_path / f"{layout}-unbroken"), rtol=0, atol=0)
        assert scalars(tmp_path / layout) == scalars(tmp_path / f"{layout}-unbroken")


@pytest.mark.parametrize("layout", ["ddp", "fsdp", "tp"])
def test_compiled_and_checkpointed_blocks_take_the_same_steps_in_every_layout(tmp_path, layout):
    write_tone_corpus(tmp_path / "corpus")
    # Compiling changes the rounding, and Adam would make whole steps of the gradients that are only rounding noise.
    common = f"parallel={layout}", "optim=max_change", "train.max_steps=5", "train.pass_utterances=1", "--stop-stage=4"
    wrapped = "train.compile=true", "train.activation_checkpointing=true"
    calls = tone_recipe(tmp_path, *common, exp="plain"), tone_recipe(tmp_path, *common, *wrapped)
    statuses, err = on_ranks(2, jobs.commands_compiling_quickly, *calls)
    assert statuses == [[0, 0]] * 2 and "compiling 1 of" in err, err
    assert_same_steps(tmp_path / "run", tmp_path / "plain")
