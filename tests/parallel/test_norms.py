"""The optimizers on shards, held to themselves on whole tensors in one process."""

import importlib.util

import jobs
import pytest
import torch
from processes import on_ranks


@pytest.mark.slow
def test_two_ranks_that_hold_squares_of_5_and_4_report_3():
    for norms, refusal in on_ranks(2, jobs.norm_of_five_and_four)[0]:
        assert norms == [3, 3, 3]
        assert "Adafactor does not treat each element by itself" in refusal


@pytest.mark.slow
def test_uneven_empty_and_replicated_shards_step_as_whole_tensors_do():
    engines = {"numba": list(jobs.RULES), "torch": ["adam", "lamb", "max_change", "scaled_adam"]}
    if importlib.util.find_spec("triton") and not torch.cuda.is_available():  # the kernels, in the interpreter
        engines["triton"] = ["lamb"]
    expected = {rule: jobs.four_steps(rule) for rule in jobs.RULES}
    for results in on_ranks(4, jobs.four_steps_on_shards, engines)[0]:
        assert len(results) >= 7
        for (engine, rule), (found, collectives) in results.items():
            torch.testing.assert_close(found, expected[rule], rtol=1e-5, atol=1e-6, msg=f"{engine} {rule}: {{}}".format)
            is_numba = engine == "numba" and rule not in ("torch", "muon")
            a_step = 3 if rule == "scaled_adam" or (is_numba and rule == "max_change") else 2
            assert collectives == 3 * a_step + (1 if is_numba else a_step)  # these kernels end a skipped step early
