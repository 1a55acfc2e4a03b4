import json

import pytest
from asr.local.demo import Demo
from support import scalars


def test_the_corpus_is_small_and_its_test_set_is_unheard():
    parts = {name: [cut.supervisions[0] for cut in cuts] for name, cuts in Demo().prepare(Demo.bundled).items()}
    assert sum(path.stat().st_size for path in Demo.bundled.iterdir()) <= 5_000_000
    assert len({word for each in parts["train"] for word in each.text.split()}) >= 30
    assert len({each.speaker for each in parts["train"]}) >= 8
    assert sum(len(each.text.split()) for each in parts["test"]) >= 500
    for field in "speaker", "text":
        seen = [{getattr(each, field) for each in part} for part in parts.values()]
        assert len(set.union(*seen)) == sum(map(len, seen))


@pytest.mark.slow
@pytest.mark.xdist_group("demo")
def test_the_demo_recognises_unheard_voices_and_says_that_they_are_synthetic(demo_run):
    results = json.loads((demo_run / "results.json").read_text())
    assert results["test"]["wer"] <= 10
    assert results["synthetic"] and "demo test (synthetic speech): WER" in (demo_run / "printed.txt").read_text()
    steps = json.loads((demo_run / "run.json").read_text())["steps"]
    assert [step for step, _ in scalars(demo_run)["change/total"]] == list(range(1, steps + 1))
