"""The score stage says no more than its sets show."""

import json
import shutil

import pytest
from released import stored_runs


@pytest.mark.slow
def test_lm_weights_that_tie_on_dev_are_called_a_tie(stored, asr_command):
    run = stored("chain")
    assert len({path.read_text() for path in run.glob("decode/dev/sweep/*.txt")}) == 1
    shutil.rmtree(run / "decode")
    status, out, err = asr_command(*stored_runs.command("chain")[:-1], f"exp_dir={run}")
    assert status == 0, err
    assert "LM weight 10 and insertion penalty 0.0, chosen on dev, in a tie with 1 other pair" in out
    assert "decoding dev with" in err and "final.pt (step 120" in err


@pytest.mark.slow
def test_a_test_set_of_one_utterance_gets_no_interval(stored, asr_command, tmp_path):
    run = stored("custom")
    (tmp_path / "single.csv").write_text("path,text\ncorpus/wav/test/an0-z-b.wav,go go go go\n")
    test = f"corpus.test={tmp_path / 'single.csv'}"
    status, out, err = asr_command(*stored_runs.command("custom")[:-1], f"exp_dir={run}", test)
    assert status == 0, err
    dev_line, test_line, _ = out.splitlines()
    assert "[" in dev_line and "[" not in test_line and test_line in (run / "train.log").read_text()
    results = json.loads((run / "results.json").read_text())
    assert results["test"]["wer_interval"] is None and results["dev"]["wer_interval"]["low"] >= 0
    assert asr_command("compare", run)[0] == 0
