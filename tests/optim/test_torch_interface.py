"""The optimizers in anyone's own training loop."""

import copy
import io
from functools import partial

import pytest
import torch
from support import assert_close, take_steps, weights
from torch import nn

from asr.errors import UserError
from asr.optim import Adam, Lamb, Muon, ScaledAdam, SgdMaxChange, Wrapped

every_rule = pytest.mark.parametrize(
    "rule",
    [
        Adam,
        Lamb,
        partial(SgdMaxChange, momentum=0.9),
        Muon,
        ScaledAdam,
        partial(Wrapped, optimizer_class=torch.optim.Adagrad),
    ],
    ids=["adam", "lamb", "sgd", "muon", "scaled_adam", "wrapped"],
)


def clone(params):
    return [param.detach().clone().requires_grad_() for param in params]


@every_rule
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_state_dict_round_trip_is_exact(device, rule, dtype):
    params = weights(device, dtype=dtype)
    optimizer = rule(params, lr=0.1, max_change=0.2)
    take_steps(optimizer, params, range(2))
    torch.save(optimizer.state_dict(), file := io.BytesIO())
    file.seek(0)
    copies = clone(params)
    restored = rule(copies, lr=9.0)
    restored.load_state_dict(torch.load(file, weights_only=True))
    take_steps(optimizer, params, [2])
    take_steps(restored, copies, [2])
    assert_close([copies, restored.state_dict()["state"]], [params, optimizer.state_dict()["state"]], 0)
    assert {value.dtype for state in restored.state.values() for value in state.values()} == {torch.float32}


@pytest.mark.parametrize(
    ("peer", "rule"),
    [(torch.optim.AdamW, Adam), (torch.optim.Adam, Adam), (partial(torch.optim.SGD, momentum=0.9), SgdMaxChange)],
)
def test_goes_on_from_torchs_state(device, peer, rule):
    theirs = weights(device)
    optimizer = peer(theirs, 0.01, weight_decay=0.3)
    take_steps(optimizer, theirs, range(5))
    ours = clone(theirs)
    restored = rule(ours, 1.0)
    restored.load_state_dict(optimizer.state_dict())
    take_steps(restored, ours, range(5, 8))
    take_steps(optimizer, theirs, range(5, 8))
    assert_close(ours, theirs)


def test_the_state_of_another_model_is_refused():
    params = weights()
    optimizer = Adam(params, 0.1)
    take_steps(optimizer, params, [0])
    with pytest.raises(ValueError, match=r"'exp_avg' is \(4, 5\), but its parameter is \(2,\)"):
        Adam(weights(shapes=[(2,)] * 3), 0.1).load_state_dict(optimizer.state_dict())


@every_rule
def test_a_deep_copy_goes_its_own_way(rule):
    params = weights()
    optimizer = rule(params, lr=0.1)
    take_steps(optimizer, params, [0])
    copies, copied = copy.deepcopy((params, optimizer))
    take_steps(copied, copies, [1])
    take_steps(optimizer, params, [1])
    assert_close(copies, params, 0)


@pytest.mark.parametrize("ours", [Adam, partial(Wrapped, optimizer_class=torch.optim.Adam)], ids=["adam", "wrapped"])
def test_follows_a_scheduler_that_also_cycles_momentum(device, ours):
    results = []
    for rule in ours, torch.optim.Adam:
        params = weights(device)
        optimizer = rule(params, lr=0.1)
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=10)
        for step in range(4):
            take_steps(optimizer, params, [step])
            scheduler.step()
        results.append(params)
    assert_close(*results)


def test_the_rate_may_be_a_tensor(device):
    held, plain, rate = weights(device), weights(device), torch.tensor(1.0, device=device)
    optimizer = Adam(held, rate)
    rate.fill_(0.25)
    take_steps(optimizer, held, [0])
    take_steps(Adam(plain, 0.25), plain, [0])
    assert_close(held, plain, 0)


@every_rule
def test_closure(rule):
    (param,) = weights(shapes=[(3,)])
    optimizer = rule([param], lr=0.1)

    def closure():
        optimizer.zero_grad()
        (loss := param.square().sum()).backward()
        return loss

    assert optimizer.step(closure) > optimizer.step(closure)


@every_rule
@pytest.mark.parametrize("unscale_first", [False, True])
def test_grad_scaler(device, rule, unscale_first):
    scaled, plain = weights(device), weights(device)
    optimizer, peer = (rule(params, lr=0.1, max_grad_value=2.0, max_grad_norm=3.0) for params in (scaled, plain))
    scaler = torch.amp.GradScaler(device.type, 1024.0)
    for factor in torch.inf, 1.0:
        optimizer.zero_grad()
        scaler.scale(factor * sum(param.square().sum() for param in scaled)).backward()
        if unscale_first:
            scaler.unscale_(optimizer)
        scaler.step(optimizer)
        scaler.update()
    sum(param.square().sum() for param in plain).backward()
    peer.step()
    assert_close([*scaled, optimizer.report.values], [*plain, peer.report.values])
    assert optimizer.skipped_steps == 1 and scaler.get_scale() == 512


def test_an_overflow_that_the_user_clamped_away_is_still_skipped(device):
    params, scaler = weights(device), torch.amp.GradScaler(device.type)
    optimizer = Adam(params, 0.1)
    scaler.scale(torch.inf * params[0].sum()).backward()
    scaler.unscale_(optimizer)
    nn.utils.clip_grad_value_(params, 1.0)
    scaler.step(optimizer)
    assert_close(params, weights(), 0)


@every_rule
def test_loading_the_initial_state_starts_afresh(rule):
    params = weights()
    optimizer = rule(params, lr=0.1)
    initial = copy.deepcopy(optimizer.state_dict())
    take_steps(optimizer, params, range(3))
    optimizer.load_state_dict(initial)
    copies = clone(params)
    take_steps(optimizer, params, [3])
    take_steps(rule(copies, lr=0.1), copies, [3])
    assert_close(params, copies, 0)


def test_load_hooks_have_the_last_word():
    params = weights()
    optimizer = Adam(params, 0.1)
    take_steps(optimizer, params, [0])
    optimizer.register_load_state_dict_pre_hook(lambda _, saved: {**saved, "state": {0: saved["state"][0]}})
    optimizer.register_load_state_dict_post_hook(lambda _: optimizer.state[params[0]]["step"].fill_(7))
    optimizer.load_state_dict(optimizer.state_dict())
    assert [state["step"] for state in optimizer.state.values()] == [7]


@every_rule
def test_groups_may_grow_and_be_edited_between_steps(device, rule):
    first, unused, swapped_in = weights(device)
    optimizer = rule([first], lr=0.1)
    take_steps(optimizer, [first], [0])
    optimizer.add_param_group({"params": [unused]})
    optimizer.step()  # the same gradients at the same addresses, but another layer
    assert (optimizer.report.layer_change > 0).tolist() == [True, False]
    assert_close(optimizer.report.change, optimizer.report.layer_change[0])
    optimizer.param_groups[1]["params"][0] = swapped_in
    take_steps(optimizer, [first, swapped_in], [1])
    assert not torch.equal(swapped_in, weights(device)[2])


def test_a_cap_may_be_set_and_lifted_between_steps(device):
    ours, exact = weights(device), weights(dtype=torch.float64)
    for params in ours, exact:
        optimizer = Adam(params, 0.1)
        for step, cap in enumerate([torch.inf, 0.01, torch.inf]):
            optimizer.param_groups[0]["max_change"] = cap
            take_steps(optimizer, params, [step])
    assert_close([param.cpu() for param in ours], exact)


def test_a_wrapped_classs_own_clip_is_taken_over_and_reported():
    class QuietlyClipping(torch.optim.SGD):
        def __init__(self, params, lr, max_grad_norm=1.0):
            super().__init__(params, lr)
            self.register_step_pre_hook(
                lambda *_: nn.utils.clip_grad_norm_(self.param_groups[0]["params"], max_grad_norm) and None
            )

    params = weights()
    for bounds, change in ({}, 1), ({"max_grad_norm": 3.0}, 3):
        optimizer = Wrapped(params, QuietlyClipping, lr=1.0, **bounds)
        take_steps(optimizer, params, [0])
        assert_close(
            [optimizer.report.change.item(), (optimizer.report.clip_factor * optimizer.report.grad_norm).item()],
            [float(change)] * 2,
        )


@every_rule
def test_frozen_tied_and_unused_parameters(device, rule):
    used, frozen, unused = weights(device)
    frozen.requires_grad_(False)
    with pytest.warns(UserWarning, match="duplicate"):
        optimizer = rule([used, frozen, used, unused], lr=0.1)
    optimizer.step()  # no gradient at all
    assert optimizer.report.change == 0 and not optimizer.report.skipped
    alone = weights(device)[:1]
    peer = rule(alone, lr=0.1)
    take_steps(optimizer, [used], range(2))
    take_steps(peer, alone, range(2))
    assert_close([used, frozen, unused], [*alone, *weights(device)[1:]], 0)
    assert optimizer.report.layer_change.tolist() == [peer.report.change, 0, 0]


@every_rule
def test_a_group_added_later_starts_at_its_own_first_step(device, rule):
    early, late, _ = weights(device)
    optimizer = rule([early], lr=0.01, max_grad_norm=torch.inf)
    take_steps(optimizer, [early], range(2))
    optimizer.add_param_group({"params": [late]})
    alone = clone([late])
    take_steps(optimizer, [late, early], [2])
    take_steps(rule(alone, lr=0.01, max_grad_norm=torch.inf), alone, [2])
    assert_close(late, alone[0])


@every_rule
def test_bf16_reports_the_step_before_rounding(device, rule):
    narrow = [*weights(device, dtype=torch.bfloat16)[:2], weights(device)[2]]
    wide = [param.detach().float().clone() for param in narrow]
    optimizer, peer = rule(narrow, lr=0.05), rule(wide, lr=0.05)
    take_steps(optimizer, narrow, [0])
    for param, source in zip(wide, narrow, strict=True):
        param.grad = source.grad.float()
    peer.step()
    assert_close(optimizer.report.values, peer.report.values)
    assert_close(narrow, wide, 2**-7)


def test_any_memory_layout(device):
    plain = nn.Conv2d(2, 2, 2).to(device)
    transposed = copy.deepcopy(plain).to(memory_format=torch.channels_last)
    for model in plain, transposed:
        take_steps(Lamb(model.parameters(), 0.1), list(model.parameters()), range(2))
    assert_close(transposed.state_dict(), plain.state_dict())


def test_autograd_notices_a_step_between_forward_and_backward(device):
    params = weights(device)
    loss = params[0].square().sum()
    take_steps(Adam(params, 0.1), params, [0])
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_subclass_with_its_own_direction_does_not_run_the_kernels():
    class Uphill(Adam):
        def direction(self, *arguments):
            return -super().direction(*arguments)

    up, down = weights(), weights()
    take_steps(Uphill(up, 0.1), up, [0])
    take_steps(Adam(down, 0.1), down, [0])
    assert_close([(a + b) / 2 for a, b in zip(up, down, strict=True)], weights())


@pytest.mark.parametrize(
    "name", ["ASGD", "Adadelta", "Adafactor", "Adamax", "NAdam", "RAdam", "RMSprop", "Rprop", "SGD"]
)
def test_an_unbounded_wrapped_class_steps_as_it_would_alone(name):
    ours, theirs, optimizer_class = weights(), weights(), getattr(torch.optim, name)
    take_steps(Wrapped(ours, optimizer_class, lr=0.01), ours, range(10))
    take_steps(optimizer_class(theirs, lr=0.01), theirs, range(10))
    assert_close(ours, theirs)


def test_a_wrapped_class_without_state_is_not_built_again_at_each_step():
    class Counted(torch.optim.SGD):
        built = 0

        def __init__(self, params, lr):
            super().__init__(params, lr)
            Counted.built += 1

    params = weights()
    optimizer = Wrapped(params, Counted, lr=0.1)
    take_steps(optimizer, params, [0])
    Counted.built = 0
    take_steps(optimizer, params, [1, 2])
    assert Counted.built == 0


def test_what_cannot_be_capped_is_refused():
    with pytest.raises(ValueError, match="LBFGS evaluates the loss within its step"):
        Wrapped(weights(), torch.optim.LBFGS)
    embedding = nn.Embedding(3, 2, sparse=True)
    embedding(torch.tensor([1])).sum().backward()
    with pytest.raises(ValueError, match="'weight' has a sparse"):
        Adam(embedding.named_parameters(), 0.1).step()


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("rule", [Adam, Lamb, partial(SgdMaxChange, momentum=0.9)])
def test_a_step_can_be_captured_in_a_cuda_graph(rule):
    captured, plain, rate = weights("cuda"), weights("cuda"), torch.tensor(0.1, device="cuda")
    optimizer, peer, graph = rule(captured, rate), rule(plain, rate), torch.cuda.CUDAGraph()
    take_steps(optimizer, captured, [0])
    take_steps(peer, plain, [0])
    with torch.cuda.graph(graph):
        optimizer.step()
    for _ in range(3):
        rate.mul_(0.5)
        graph.replay()
        peer.step()
    assert_close([*captured, optimizer.report.values], [*plain, peer.report.values], 0)


def test_a_class_that_refuses_some_parameters_is_refused_as_it_is_built():
    layer = torch.nn.Linear(4, 3)
    with pytest.raises(UserError, match=r"Muon cannot update the 1-dimensional parameters bias \(.*2D"):
        Wrapped(layer.named_parameters(), torch.optim.Muon, lr=0.1)

    twin = layer.weight.detach().clone().requires_grad_()
    optimizer, plain = Wrapped([layer.weight], torch.optim.Muon, lr=0.1), torch.optim.Muon([twin], lr=0.1)
    with pytest.raises(UserError, match="1-dimensional"):
        optimizer.add_param_group({"params": [layer.bias]})
    layer.weight.grad = torch.randn(3, 4)
    twin.grad = layer.weight.grad.clone()
    optimizer.step()
    plain.step()
    assert len(optimizer.param_groups) == 1
    torch.testing.assert_close(layer.weight, twin)
