"""Muon against torch's Muon and AdamW."""

import pytest
import torch
from support import assert_close, take_steps, weights
from torch import nn

from asr.compose import compose
from asr.optim import Muon
from asr.optim._newton_schulz import orthogonalized

MATRICES = (4, 5), (9, 3), (3, 1)


@pytest.mark.parametrize(
    "settings",
    [{}, dict(nesterov=False, momentum=0.8, weight_decay=0.0), dict(adjust_lr_fn="match_rms_adamw", ns_steps=3)],
)
def test_matrices_step_as_in_torchs_muon(settings):
    ours, theirs = weights(shapes=MATRICES), weights(shapes=MATRICES)
    take_steps(Muon(ours, 0.02, **settings), ours, range(10))
    take_steps(torch.optim.Muon(theirs, 0.02, **settings), theirs, range(10))
    assert_close(ours, theirs, 1e-6)


def test_bf16_imitated_in_float32_rounds_as_bf16_does(monkeypatch):
    monkeypatch.setattr("asr.optim._newton_schulz._SMALL", 0)
    monkeypatch.setattr("asr.optim._newton_schulz._multiplies_bf16", lambda device: False)
    shapes = [(6, 11), (12, 5)] * 8
    ours, theirs = weights(shapes=shapes), weights(shapes=shapes)
    take_steps(Muon(ours, 1.0), ours, [0])
    take_steps(torch.optim.Muon(theirs, 1.0), theirs, [0])
    errors = torch.stack([(a - b).abs().max() for a, b in zip(ours, theirs, strict=True)])
    # A sum in another order now and then rounds the other way, which the later iterations amplify.
    assert errors.median() < 1e-6 and errors.max() < 0.05


def test_the_iteration_is_a_polynomial_of_the_singular_values_also_in_a_stack():
    stack = torch.randn(3, 7, 4, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    left, values, right = torch.linalg.svd(stack, full_matrices=False)
    values = values / values.norm(dim=1, keepdim=True)
    for _ in range(5):
        values = 3.4445 * values - 4.775 * values**3 + 2.0315 * values**5
    found = orthogonalized(stack, (3.4445, -4.775, 2.0315), 5, 1e-7, bf16=False)
    assert_close(found, left * values[:, None] @ right, 1e-10)


def test_kernels_are_flattened_and_all_else_gets_adamw():
    shapes = {"conv": (4, 3, 2), "bias": (4,), "depthwise": (4, 1, 3), "scale": (), "output.weight": (5, 4)}
    ours = weights(shapes=shapes.values())
    kernel, *rest = weights(shapes=shapes.values())
    flat = kernel.detach().flatten(1).requires_grad_()
    optimizer = Muon(zip(shapes, ours, strict=True), 0.02, adam_for=("output.*",))
    peers = torch.optim.Muon([flat], 0.02), torch.optim.AdamW(rest, 0.02, weight_decay=0.1)
    for step in range(4):
        take_steps(optimizer, ours, [step])
        for theirs, own in zip([flat, *rest], ours, strict=True):
            theirs.grad = own.grad.view_as(theirs).clone()
        for peer in peers:
            peer.step()
    assert_close([ours[0].flatten(1), *ours[1:]], [flat, *rest], 1e-6)


def test_goes_on_from_the_state_of_torchs_muon():
    theirs = weights(shapes=MATRICES)
    peer = torch.optim.Muon(theirs, 0.02, momentum=0.9, eps=1e3)
    take_steps(peer, theirs, range(3))
    ours = [param.detach().clone().requires_grad_() for param in theirs]
    optimizer = Muon(ours)
    optimizer.load_state_dict(peer.state_dict())
    take_steps(optimizer, ours, [3])
    take_steps(peer, theirs, [3])
    assert_close(ours, theirs, 1e-6)


def test_patterns_need_names():
    with pytest.raises(ValueError, match=r"adam_for=.* unless you pass model.named_parameters"):
        Muon(nn.Linear(2, 2).parameters(), adam_for=("*output.*",))


def test_a_recipe_leaves_embeddings_and_output_layers_to_adam():
    settings = compose("demo", ["optim=muon"])
    model = settings.model.build(settings.features.num_mel_bins, 10, 5)
    optimizer = settings.optim.build(model.named_parameters())
    take_steps(optimizer, list(model.parameters()), [0])
    matrices = {name: param for name, param in model.named_parameters() if param.dim() == 2}
    by_adam = {name.split(".")[-2] for name, param in matrices.items() if "exp_avg" in optimizer.state[param]}
    assert by_adam == {"embedding", "output", "ctc_output"}
