import pytest
import torch
from torch import nn

from asr.runs import RunFolder, weights
from asr.runs.weights import SkippingInitialisation, load_weights


def new_model(layers=3):
    return nn.Sequential(nn.Embedding(5, 4), *(nn.Linear(4, 4) for _ in range(layers)), nn.BatchNorm1d(4))


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(weights, "_BYTES_AT_A_TIME", 100)
    folder = RunFolder(tmp_path)
    folder.write_final_model({"model": new_model().state_dict(), "average": new_model().state_dict()})
    return folder


@pytest.mark.parametrize("averaged", [True, False])
def test_loading_in_parts_gives_the_stored_weights_and_draws_no_random_number(folder, averaged):
    before = torch.get_rng_state()
    with SkippingInitialisation():
        model = new_model()
    assert torch.equal(torch.get_rng_state(), before)
    assert len(list(weights.weights_in_parts(folder, folder.model))) > 2
    load_weights(model, folder, folder.model, averaged)
    expected = torch.load(folder.model)["average" if averaged else "model"]
    torch.testing.assert_close(dict(model.state_dict()), dict(expected), rtol=0, atol=0)


@pytest.mark.parametrize("layers", [2, 4])
def test_the_weights_of_another_model_are_refused(folder, layers):
    with pytest.raises(RuntimeError):
        load_weights(new_model(layers), folder, folder.model)
