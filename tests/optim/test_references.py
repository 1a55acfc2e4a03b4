"""Each rule against torch, ONNX Runtime's test values, or its reference's maths written out in float64."""

import json
import math

import numpy as np
import pytest
import torch
from support import assert_close, shared, take_steps, weights

from asr.optim import Adam, Lamb, SgdMaxChange

UNCAPPED = dict(max_change=math.inf, max_change_per_layer=math.inf)


def long_run(request):
    return range(6 if "triton" in request.node.name and not torch.cuda.is_available() else 300)


@pytest.mark.parametrize(("mode", "peer"), [("l2", torch.optim.Adam), ("decoupled", torch.optim.AdamW)])
def test_adam_matches_torch(device, request, mode, peer):
    ours, theirs = weights(device), weights()
    settings = dict(lr=0.01, betas=(0.8, 0.99), eps=1e-3, weight_decay=0.1)
    take_steps(Adam(ours, weight_decay_mode=mode, **settings), ours, long_run(request))
    take_steps(peer(theirs, **settings), theirs, long_run(request))
    assert_close(ours, theirs)


@pytest.mark.parametrize("more", [{}, dict(momentum=0.9, dampening=0.3), dict(momentum=0.8, nesterov=True)])
def test_uncapped_sgd_matches_torch(device, request, more):
    ours, theirs = weights(device), weights()
    take_steps(SgdMaxChange(ours, 0.01, weight_decay=0.1, **more, **UNCAPPED), ours, long_run(request))
    take_steps(torch.optim.SGD(theirs, 0.01, weight_decay=0.1, **more), theirs, long_run(request))
    assert_close(ours, theirs)


def test_clamp_and_clip_match_torchs(device):
    ours, theirs = weights(device), weights()
    optimizer, peer, norms = (
        Adam(ours, 0.01, eps=0.1, max_grad_value=1.0, max_grad_norm=2.0),
        torch.optim.Adam(theirs, 0.01, eps=0.1),
        [],
    )

    def bound(*_):
        torch.nn.utils.clip_grad_value_(theirs, 1.0)
        norms.append(torch.nn.utils.clip_grad_norm_(theirs, 2.0))

    peer.register_step_pre_hook(bound)
    take_steps(optimizer, ours, range(3))
    take_steps(peer, theirs, range(3))
    assert_close([*ours, optimizer.report.grad_norm, optimizer.report.clip_factor], [*theirs, norms[-1], 2 / norms[-1]])
    assert optimizer.report.clamped == sum((param.grad.abs() > 1).sum() for param in ours) > 0


@pytest.mark.slow
def test_onnx_runtimes_test_values(device):
    cases, checked = json.loads(shared("ort_vectors.json").read_text())["cases"], 0
    for case in cases:
        given = case["attributes"]
        params = [torch.tensor(tensor["w"], device=device) for tensor in case["tensors"]]
        settings = dict(
            lr=given["lr"], betas=(given["alpha"], given["beta"]), eps=given["epsilon"], weight_decay=given["lambda"]
        )
        settings.update(bias_correction=bool(given["do_bias_correction"] and given["step"]), max_grad_norm=math.inf)
        if case["optimizer"] == "adam":
            rule = Adam
            settings.update(weight_decay_mode=["decoupled", "after_update"][given["weight_decay_mode"]])
        else:
            rule = Lamb
            settings.update(
                {key: given[key] for key in ("ratio_min", "ratio_max") if given[key] is not None},
                trust_without_decay=True,
            )
        if max(settings["betas"]) >= 1:
            with pytest.raises(ValueError, match="betas"):
                rule(params, **settings)
            continue
        optimizer = rule(params, **settings)
        # The norm is an input there, and often not the gradient's, so the clip is applied beforehand.
        divisor = max(case["loss_scale"], (case["grad_norm"] or 0) / given["max_norm_clip"])
        for param, tensor in zip(params, case["tensors"], strict=True):
            param.grad = param.new_tensor(tensor["g"]) / divisor * (1 if given["do_update"] else math.inf)
            state = dict(step=max(given["step"] - 1, 0), exp_avg=tensor["m"], exp_avg_sq=tensor["v"])
            optimizer.state[param] = {key: param.new_tensor(value) for key, value in state.items()}
        optimizer.step()
        for param, tensor in zip(params, case["tensors"], strict=True):
            state = optimizer.state[param]
            for key, found in ("w_new", param), ("m_new", state["exp_avg"]), ("v_new", state["exp_avg_sq"]):
                np.testing.assert_allclose(
                    found.cpu(), tensor[key], 1e-6, case["atol"], err_msg=f"{case['name']}: {key}"
                )
        checked += 1
    assert checked == sum(max(case["attributes"]["alpha"], case["attributes"]["beta"]) < 1 for case in cases) >= 25


def follow(optimizer, params, expected_step, steps=4, scale=1.0):
    expected = [param.detach().cpu().double().numpy() for param in params]
    for step in range(1, steps + 1):
        take_steps(optimizer, params, [step], scale)
        expected_step(expected, [param.grad.cpu().double().numpy() for param in params], step)
        assert_close(params, [torch.from_numpy(x) for x in expected])


@pytest.mark.parametrize("decay", [0.01, 0.0])
def test_lamb_is_apexs_by_default(device, decay):
    params = weights(device)
    m, v = ([np.zeros(param.shape) for param in params] for _ in range(2))

    def apex(ws, gs, t):
        divisor = max(1, np.sqrt(sum((g**2).sum() for g in gs)))
        for i, (w, g) in enumerate(zip(ws, gs, strict=True)):
            m[i], v[i] = 0.9 * m[i] + 0.1 * g / divisor, 0.999 * v[i] + 0.001 * (g / divisor) ** 2
            u = m[i] / (1 - 0.9**t) / (np.sqrt(v[i] / (1 - 0.999**t)) + 1e-6) + decay * w
            w -= 0.1 * (np.linalg.norm(w) / np.linalg.norm(u) if decay else 1) * u

    follow(Lamb(params, 0.1, weight_decay=decay), params, apex)


@pytest.mark.parametrize(("cap_momentum", "nesterov"), [(True, False), (False, False), (True, True)])
def test_max_change_is_kaldis(device, cap_momentum, nesterov):
    params = weights(device, [(20,), (9,), (8,), (7,), (9,), (1,)])
    buffers = [np.zeros(param.shape) for param in params]

    def kaldi(ws, gs, _):
        directions = []
        for w, g, buffer in zip(ws, gs, buffers, strict=True):
            buffer[:] = 0.9 * buffer + g + 0.01 * w
            d = g + 0.01 * w + 0.9 * buffer if nesterov else buffer if cap_momentum else buffer.copy()
            d *= min(1, 0.75 / (0.3 * np.linalg.norm(d)))
            directions.append(d)
        whole = 0.3 * np.sqrt(sum((d**2).sum() for d in directions))
        for w, d in zip(ws, directions, strict=True):
            w -= 0.3 * min(1, 1.5 / whole) * d

    optimizer = SgdMaxChange(params, 0.3, 0.9, nesterov=nesterov, weight_decay=0.01, cap_momentum=cap_momentum)
    follow(optimizer, params, kaldi)
    assert optimizer.report.model_factor < 1 and optimizer.report.layer_factor.min() < 1


@pytest.mark.parametrize(
    ("weight", "bounds", "ratio"),
    [
        (2.0, dict(ratio_max=10), 2),
        (2.0, dict(ratio_max=1.5), 1.5),
        (2.0, dict(ratio_min=3), 3),
        (0.0, dict(ratio_min=3), 1),
    ],
)
def test_lambs_ratio(device, monkeypatch, weight, bounds, ratio):
    """2,500 elements: the weights' norm is 100 (or 0), and the first direction's is 50."""
    monkeypatch.setattr(pytest.importorskip("asr.ops.update.gpu"), "BLOCK", 1024)
    param = torch.full((2500,), weight, device=device)
    param.grad = torch.ones_like(param)
    optimizer = Lamb([param], 0.1, eps=1e-12, weight_decay=0, trust_without_decay=True, **bounds)
    optimizer.step()
    assert optimizer.report.trust_ratio.item() == pytest.approx(ratio, rel=1e-5)
    assert_close(param, torch.full((2500,), weight - 0.1 * ratio))
