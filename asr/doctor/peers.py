"""Times our ops beside what other libraries offer for the same work. The benchmarks use these contenders too."""

import importlib
import importlib.util
from collections.abc import Callable, Sequence
from functools import partial

import torch
import torch.nn.functional as F
import torchaudio
from torch import Tensor

from asr.doctor.finding import Finding
from asr.doctor.sizes import FRAMES_PER_LABEL, Sizes, op_call
from asr.errors import UserError
from asr.kernel_choice.measuring import Work, peak_gpu_mib, race
from asr.kernel_choice.workloads import ragged_lengths
from asr.ops import edit_distance, joint_rnnt_loss, k2_backend, lfmmi
from asr.optim import Adam

Contenders = dict[str, Work]
OURS = "ours"


class JointAndLoss:
    """The joint network and its loss, forward and backward: in bf16 on a GPU, and in float32 on a CPU."""

    def __init__(self, device: torch.device, sizes: Sizes) -> None:
        self.device = device
        self.on_gpu = device.type == "cuda"
        width = sizes.width // 2
        dtype = torch.bfloat16 if self.on_gpu else torch.float32
        frames = ragged_lengths(sizes.batch, sizes.frames).int()
        labels = (frames / FRAMES_PER_LABEL).int()
        most_labels = int(labels.max())
        self.enc = torch.randn(sizes.batch, sizes.frames, width, device=device, dtype=dtype, requires_grad=True)
        self.pred = torch.randn(sizes.batch, most_labels + 1, width, device=device, dtype=dtype, requires_grad=True)
        self.output = torch.nn.Linear(width, sizes.classes, device=device)
        self.targets = torch.randint(1, sizes.classes, (sizes.batch, most_labels), dtype=torch.int32, device=device)
        self.frames = frames.to(device)
        self.labels = labels.to(device)
        self.cells = int((frames * (labels + 1)).sum())

    def ours(self, dropout: float = 0.0) -> None:
        """Run `joint_rnnt_loss`."""
        inputs = self.enc, self.pred, self.output.weight, self.output.bias
        joint_rnnt_loss(*inputs, self.targets, self.frames, self.labels, dropout=dropout).sum().backward()

    def peers(self) -> Contenders:
        """Return torchaudio's loss and, if k2 works on this device, its full and its pruned loss."""
        contenders: Contenders = {"torchaudio": self._torchaudio}
        if has_k2(self.device):
            contenders |= self._k2_losses()
        return contenders

    def _logits(self, enc: Tensor, pred: Tensor) -> Tensor:
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.on_gpu):
            return self.output(F.relu(enc + pred))

    def _torchaudio(self) -> None:
        logits = self._logits(self.enc[:, :, None], self.pred[:, None])
        logits = logits.to(torch.float16 if self.on_gpu else torch.float32)  # it does not take bf16
        torchaudio.functional.rnnt_loss(logits, self.targets, self.frames, self.labels, 0, reduction="sum").backward()

    def _k2_losses(self) -> Contenders:
        k2 = k2_backend.require()
        symbols = self.targets.long()
        boundary = F.pad(torch.stack([self.labels, self.frames], 1).long(), (2, 0))
        from_enc = torch.nn.Linear(self.output.in_features, self.output.out_features, device=self.device)
        from_pred = torch.nn.Linear(self.output.in_features, self.output.out_features, device=self.device)

        def full() -> None:
            logits = self._logits(self.enc[:, :, None], self.pred[:, None]).float()
            k2.rnnt_loss(logits, symbols, 0, boundary, reduction="sum").backward()

        def pruned() -> None:
            with torch.autocast(self.device.type, torch.bfloat16, enabled=self.on_gpu):
                rough_logits = from_pred(self.pred).float(), from_enc(self.enc).float()
            rough, visits = k2.rnnt_loss_smoothed(
                *rough_logits, symbols, 0, 0.25, 0.0, boundary, reduction="sum", return_grad=True
            )
            band = k2.get_rnnt_prune_ranges(*visits, boundary, 5)
            logits = self._logits(*k2.do_rnnt_pruning(self.enc, self.pred, band)).float()
            (rough / 2 + k2.rnnt_loss_pruned(logits, symbols, band, 0, boundary, reduction="sum")).backward()

        return {"k2, full": full, "k2, pruned to 5": pruned}


def has_k2(device: torch.device) -> bool:
    """Return whether k2 imports and has kernels for this device."""
    try:
        k2_backend.check_device(device)
    except UserError:
        return False
    return True


def parameters_with_gradients(shapes: Sequence[Sequence[int]], device: torch.device) -> list[Tensor]:
    """Return random tensors of these shapes, each with a random gradient."""
    params = [torch.randn(tuple(shape), device=device) for shape in shapes]
    for param in params:
        param.grad = torch.randn_like(param)
    return params


def clipped_adamw(params: list[Tensor], with_changes: bool = False) -> Work:
    """Return a step of torch's clipping and fused AdamW. `with_changes` also measures how far each tensor moves."""
    optimizer = torch.optim.AdamW(params, fused=True)

    def step() -> None:
        before = [param.clone() for param in params] if with_changes else []
        torch.nn.utils.clip_grad_norm_(params, 1.0)
        optimizer.step()
        if with_changes:
            torch._foreach_sub_(before, params)
            torch.stack(torch._foreach_norm(before))

    return step


def _joint_contenders(device: torch.device, sizes: Sizes) -> Contenders:
    work = JointAndLoss(device, sizes)
    return {OURS: work.ours, **work.peers()}


def _optimizer_contenders(device: torch.device, sizes: Sizes) -> Contenders:
    fresh = partial(parameters_with_gradients, op_call("optimizer", sizes).sizes["shapes"], device)
    return {
        OURS: Adam(fresh(), 1e-3, weight_decay=0.01, max_grad_norm=1.0).step,
        "clip and fused AdamW": clipped_adamw(fresh()),
        "the same with each tensor's change": clipped_adamw(fresh(), with_changes=True),
    }


def denominator_contenders(device: torch.device, sizes: Sizes) -> Contenders:
    """Return the denominator without its leak in our kernel, in a plain torch loop and, if it works here, in k2."""
    call = op_call("lfmmi_denominator", sizes)
    graph = call.sizes["graph"]
    outputs = torch.randn(sizes.batch, sizes.chain_frames, call.sizes["pdfs"], device=device, requires_grad=True)
    frames = torch.full((sizes.batch,), sizes.chain_frames)
    source, target, pdf = (torch.tensor(x, device=device).long() for x in (graph.source, graph.target, graph.pdf))
    probability, initial, final = (
        torch.tensor(x, device=device).exp()[:, None] for x in (graph.weight, graph.initial, graph.final)
    )

    def ours() -> Tensor:
        return torch.autograd.grad(lfmmi.denominator(outputs, frames, graph).log_likelihood.sum(), outputs)[0]

    def plain_loop() -> Tensor:
        alpha = initial.expand(-1, sizes.batch)
        scales = []
        for likelihoods in outputs.exp().permute(1, 2, 0).contiguous().unbind():
            flow = alpha.index_select(0, source) * likelihoods.index_select(0, pdf) * probability
            alpha = torch.zeros_like(alpha).index_add(0, target, flow)
            scales.append(alpha.sum(0))
            alpha = alpha / scales[-1]
        scales.append((alpha * final).sum(0))
        return torch.autograd.grad(torch.stack(scales).log().sum(), outputs)[0]

    contenders: Contenders = {OURS: ours, "a plain torch loop": plain_loop}
    if has_k2(device):
        fsa = graph.to_k2()
        contenders["k2, beam 8"] = lambda: k2_backend.load("graphs").path_sums(outputs, frames, [fsa], 8.0)
    return contenders


def edit_distance_contenders(device: torch.device, sizes: Sizes) -> Contenders:
    """Return our edit distance of pairs that are already encoded and, if it is installed, kaldialign's."""
    ref = torch.randint(1000, (sizes.scored_pairs, 35))
    hyp = torch.where(torch.rand(ref.shape) < 0.1, 0, ref)
    lengths = torch.randint(5, 36, (sizes.scored_pairs,))
    contenders: Contenders = {OURS: partial(edit_distance, *(x.to(device) for x in (ref, hyp, lengths, lengths)))}
    if importlib.util.find_spec("kaldialign"):
        kaldialign = importlib.import_module("kaldialign")
        pairs = [(r[:n], h[:n]) for r, h, n in zip(ref.tolist(), hyp.tolist(), lengths.tolist(), strict=True)]
        contenders["kaldialign"] = lambda: [kaldialign.edit_distance(*pair) for pair in pairs]
    return contenders


# For the other ops, the stock body is the peer: cuDNN for the LSTM, and torch's own loss for CTC.
CONTENDERS: dict[str, Callable[[torch.device, Sizes], Contenders]] = {
    "joint_rnnt": _joint_contenders,
    "lfmmi_denominator": denominator_contenders,
    "optimizer": _optimizer_contenders,
    "edit_distance": edit_distance_contenders,
}


def against_peers(op: str, device: torch.device, sizes: Sizes) -> Finding:
    """Time an op beside every peer that is installed."""
    contenders = CONTENDERS[op](device, sizes)
    if len(contenders) == 1:
        return Finding("skipped", "no peer is installed")
    return timing_finding(contenders, device, sizes.rounds)


def timing_finding(contenders: Contenders, device: torch.device, rounds: int) -> Finding:
    """Race contenders, and give each one's time as a multiple of ours, with its peak memory on a GPU."""
    too_large = [name for name, work in contenders.items() if name != OURS and not _fits_into_memory(work)]
    contenders = {name: work for name, work in contenders.items() if name not in too_large}
    times = race(contenders, device, rounds)
    mib = {name: peak_gpu_mib(work, device) for name, work in contenders.items()}
    entries = []
    for name in contenders:
        ratio = "" if name == OURS else f" ({times[name] / times[OURS]:.2f}× ours)"
        memory = "" if mib[name] is None else f" in {mib[name]:,.0f} MiB"
        entries.append(f"{name}: {times[name]:.4g} ms{ratio}{memory}")
    entries += [f"{name}: out of memory" for name in too_large]
    return Finding.of(True, "; ".join(entries), ms=times, peak_mib=mib)


def _fits_into_memory(work: Callable[[], object]) -> bool:
    try:
        work()
    except torch.OutOfMemoryError:
        return False
    return True
