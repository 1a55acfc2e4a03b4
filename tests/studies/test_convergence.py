import json
import math

import numpy as np
import pytest
from studies.made_runs import log_steps, made_run

from asr.studies.convergence import NO_POINT, PASSES, TOO_FAST, TOO_SLOW, Expectation, check, pruned
from asr.studies.records import Point, Record, epoch_samples, load_record


@pytest.fixture(scope="module")
def checker():
    return pytest.importorskip("mlperf_logging.rcp_checker.rcp_checker")


def given(record, batch, epochs, validate_epochs=1):
    size = record.samples_per_epoch(batch, "keep")
    return Point(batch, None, "keep", size, validate_epochs, [size * each for each in epochs])


def mlperf_says(checker, folder, batch, epochs):
    for number, count in enumerate(epochs):
        entries = [
            {"key": "submission_benchmark", "value": "rnnt"},
            {"key": "global_batch_size", "value": batch},
            {"key": "eval_accuracy", "value": 0.05, "metadata": {"epoch_num": min(count, 999)}},
            {"key": "run_stop", "metadata": {"status": "success" if count < math.inf else "aborted"}},
        ]
        (folder / f"result_{number}.txt").write_text("".join(f":::MLLOG {json.dumps(each)}\n" for each in entries))
    passed, message, _ = checker.check_directory(str(folder), "training", "3.1.0", False, False, rcp_pass="pruned_rcps")
    return PASSES if passed else NO_POINT if "Missing" in message else TOO_FAST


def test_the_lowest_accepted_epochs_are_mlperfs(checker):
    record = load_record("mlperf")
    lowest = [Expectation.of(point).accepted(10)[0] / point.samples_per_epoch for point in record.points]
    assert lowest == pytest.approx([39.09, 42.40, 47.57, 55.29, 63.77, 91.00], abs=0.005)
    theirs = checker.RCP_Checker("training", "3.1.0", "rnnt", False)
    assert lowest == pytest.approx([entry["Min Epochs"] for entry in theirs.rcp_data.values()], abs=2e-4)
    assert [point.batch for point in pruned(record.points)] == [each["BS"] for each in theirs.pruned_rcp_data.values()]


def test_too_fast_is_what_mlperfs_checker_says(checker, tmp_path, monkeypatch):
    record, draw, verdicts = load_record("mlperf"), np.random.default_rng(0), []
    theirs = checker.RCP_Checker("training", "3.1.0", "rnnt", False)
    monkeypatch.setattr(checker, "RCP_Checker", lambda *_: theirs)  # it takes long to build
    for batch in 256, 512, 768, 1024, 1536, 2048, 2500, 3072, 4096, 6144, 8192:
        limit = check(record, given(record, min(batch, 6144), [1] * 10)).lowest / record.utterances
        cases = [[round(limit + gap, 3)] * 10 for gap in (-0.01, 0.01)]
        cases += [np.round(draw.normal(limit, 2, 10)).tolist() for _ in range(6)]
        for epochs in *cases, [*cases[-1][1:], math.inf]:
            verdicts.append(check(record, given(record, batch, epochs)).verdict.replace(TOO_SLOW, PASSES))
            assert verdicts[-1] == mlperf_says(checker, tmp_path, batch, epochs), (batch, epochs)
    assert min(map(verdicts.count, (PASSES, TOO_FAST, NO_POINT))) >= 10


def test_pruning_is_mlperfs_on_other_records(checker, tmp_path, monkeypatch):
    monkeypatch.setattr(checker.RCP_Checker, "_find_min_acceptable_mean", lambda *_: 1)  # slow, and not needed
    for seed in range(40):
        epochs = np.random.default_rng(seed).normal(40 + 2 * np.arange(6)[:, None], 9, (6, 5)).tolist()
        entries = {
            str(n): {"Benchmark": "rnnt", "BS": 2**n, "Hyperparams": {}, "Epochs to converge": each}
            for n, each in enumerate(epochs)
        }
        (tmp_path / "points").write_text(json.dumps(entries))
        with (tmp_path / "points").open() as file:
            theirs = checker.RCP_Checker("training", "3.1.0", "rnnt", False, file).pruned_rcp_data
        ours = pruned([Point(2**n, None, "keep", 1, 1, each) for n, each in enumerate(epochs)])
        assert [point.batch for point in ours] == [entry["BS"] for entry in theirs.values()]


def test_a_records_own_runs_pass_even_at_a_pruned_point(checker):
    record = load_record("mlperf")
    assert {check(record, point).verdict for point in record.points} == {PASSES}


def test_epochs_convert_as_in_mlperfs_unet_table():
    sizes = [[epoch_samples(168, batch, policy) for policy in ("pad", "drop")] for batch in (32, 56, 64, 80)]
    assert sizes == [[192, 160], [168, 168], [192, 128], [240, 160]]


def test_runs_are_compared_by_samples_whatever_their_last_batch(asr_command, tmp_path):
    point = Point(80, None, "pad", 240, 1, [240 * epochs for epochs in (1500, 1619, 1619, 1740)])
    Record("unet", 5, 168, [point]).save(tmp_path / "record")
    words = "convergence", "check", "--record", tmp_path / "record", "--batch", 80, "--epochs", 2463, "--last-batch"
    assert asr_command(*words, "drop")[0] == 0 and TOO_SLOW in asr_command(*words, "pad")[1]


def test_rarer_validation_is_not_taken_for_slowness():
    record = Record("made", 5, 100, [Point(10, None, "keep", 100, 1, [1700, 1700, 1700, 1750])])
    assert [check(record, given(record, 10, [20], every)).verdict for every in (1, 4)] == [TOO_SLOW, PASSES]


def train(root, epochs, **settings):
    """Runs whose dev WER is 5.1 after so many epochs of one step, and 50 before."""
    for seed, count in enumerate(epochs):
        info = {"samples_per_epoch": 10}
        run = made_run(root / str(seed), seed, info=info, train__epochs=40, train__global_batch=10, **settings)
        log_steps(run, {"dev/wer": [50 if epoch < count else 5.1 for epoch in range(1, 41)]})
    return root


@pytest.fixture
def record(asr_command, tmp_path):
    runs, path = train(tmp_path / "reference", [19, 20, 20, 21, 22, 30]), tmp_path / "record.json"
    assert asr_command("convergence", "record", runs, "--target-wer", 5.1, "--out", path)[0] == 0
    return path


@pytest.mark.parametrize(
    ("epochs", "verdict"),
    [([22], PASSES), ([20, 21, 99], PASSES), ([20, 99, 99], TOO_SLOW), ([35], TOO_SLOW), ([8, 9], TOO_FAST)],
)
def test_later_runs_are_checked_in_both_directions(asr_command, tmp_path, record, epochs, verdict):
    (point,) = load_record(str(record)).points
    assert (point.batch, point.last_batch, point.samples) == (10, "keep", [190, 200, 200, 210, 220, 300])
    status, out, _ = asr_command("convergence", "check", train(tmp_path / "later", epochs), "--record", record)
    assert status == (verdict != PASSES) and out.rstrip().endswith(verdict)


@pytest.mark.parametrize(
    ("epochs", "kept"), [([19, 20, 24, 99], True), ([19, 20, 99], False), ([19, 20, 24, 99, 99], False)]
)
def test_a_record_keeps_one_missed_run_as_its_slowest(asr_command, tmp_path, epochs, kept):
    runs, path = train(tmp_path / "reference", epochs), tmp_path / "record.json"
    status, out, err = asr_command("convergence", "record", runs, "--target-wer", 5.1, "--out", path)
    assert "never reached" in err and (status, path.exists()) == (0 if kept else 2, kept)
    if kept:
        assert "4 (1 missed)" in out and json.loads(path.read_text())["points"][0]["samples"] == [190, 200, 240, None]
        expected = Expectation.of(load_record(str(path)).points[0])
        assert (expected.mean, expected.deviation) == pytest.approx((220, np.std([190, 200, 240])))


@pytest.mark.slow
@pytest.mark.xdist_group("demo")
def test_the_shipped_record_is_of_the_demo_as_it_is(asr_command, demo_run):
    """The verdict on one run is left open, since another processor rounds as another seed would."""
    status, out, err = asr_command("convergence", "check", demo_run)
    assert status in (0, 1) and "against the record of demo" in out and "differs from the record" not in out + err
    (point,) = load_record("demo").points
    assert point.samples_per_epoch == json.loads((demo_run / "run.json").read_text())["samples_per_epoch"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("record reference --out new", "--target-wer"),
        ("record reference --out new --target-wer 1", "never reached 1"),
        ("record reference/0 --out new --target-wer 6", "3 seeds or more"),
        ("check reference", "there is no record 'made'"),
        ("check reference --record reference/0/results.json", "is no convergence record"),
        ("check reference --record reference/0/run.json", "is damaged"),
        ("check reference --record record.json --target-wer 3", "does not take --target-wer"),
        ("check --record record.json --batch 20 --epochs 20", "no point for a batch of 20"),
        ("check --record record.json --batch 10 --epochs 20;21", "a number above 0"),
    ],
)
def test_wrong_input(asr_command, record, monkeypatch, words, message):
    monkeypatch.chdir(record.parent)
    status, _, err = asr_command("convergence", *words.split())
    assert status == 2 and message in err
