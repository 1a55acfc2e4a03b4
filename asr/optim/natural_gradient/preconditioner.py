"""The preconditioners of one side, inputs or outputs, of several layers of one shape.

A step needs only sums over the rows X. They add up over micro-batches and ranks, so no row is kept.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from asr.optim.natural_gradient.covariance import Covariance
from asr.optim.natural_gradient.frame_sums import Probed
from asr.optim.natural_gradient.rows import Rows

_HISTORY_ROWS = 2000
_LARGEST_WEIGHT = 0.9  # of one step's rows in the estimate
_FIRST_ITERATIONS = 3


class Preconditioners:
    """Maps the rows X of each member to X̂ = X − X Rᵀ diag(e) R, and keeps the sums that give ‖X‖ / ‖X̂‖.

    R is the basis of the member's `Covariance`, and e is its damping. With the probe B = diag(√(2e − e²)) R,
    ‖X̂‖² = ‖X‖² − ‖X Bᵀ‖². A member that has not yet started leaves its rows as they are.

    Args:
        totals: Where to keep each member's N, ‖X‖² and ‖X Bᵀ‖², of shape (members, 3) and in float64.
        rank: The rank of each member's estimate.
        columns: The width of the rows. Rows that are one short of it get a last column of ones, for a bias.
        dtype: The dtype of the rows.
        history_steps: The estimates remember about this many updates. If it is None, they remember 2,000 rows.
    """

    def __init__(self, totals: Tensor, rank: int, columns: int, dtype: torch.dtype, history_steps: int | None) -> None:
        self._totals = totals
        self._rank = min(rank, columns - 1)
        self._columns = columns
        self._dtype = dtype
        self._history_steps = history_steps
        self._started = [False] * len(totals)
        self._estimates = Covariance.initial(len(totals), self._rank, columns, totals.device)
        self._products: dict[int, Tensor] = {}  # B XᵀX, or the whole XᵀX of a member that has not started
        self._derive_factors()

    def _derive_factors(self) -> None:
        damping = self._estimates.damping()[..., None]
        for member, started in enumerate(self._started):
            if not started:
                damping[member].zero_()
        basis = self._estimates.basis.to(self._dtype)
        self._probe_lengths = (damping * (2 - damping)).sqrt_()
        self._probes = (self._probe_lengths.to(self._dtype) * basis).contiguous().unbind()
        self._dampers = damping.sqrt_().to(self._dtype) * basis

    def probe(self, member: int, rows: Rows) -> Probed:
        """Return the rows X together with B Xᵀ."""
        probe = self._probes[member]
        if rows.width == self._columns:
            return Probed(rows, rows.projected(probe))
        of_inputs, of_ones = probe.split_with_sizes((rows.width, 1), 1)
        return Probed(rows, rows.projected(of_inputs).add_(of_ones))

    def add_product(self, member: int, probed: Probed, real: Tensor) -> None:
        """Add the rows whose `real` is 1 to the member's product, which `start` and `update` need."""
        rows = probed.rows
        has_ones = rows.width < self._columns
        left = probed.probed if self._started[member] else F.pad(rows.matrix(), (0, int(has_ones)), value=1).T
        left = left * real
        product = rows.weighted_sums(left)
        if has_ones:
            product = torch.cat([product, left.sum(1, keepdim=True)], 1)
        self._products[member] = product.add_(self._products[member]) if member in self._products else product

    def add_matrices(self, matrices: Tensor, members: list[int], for_update: bool) -> None:
        """Take all rows of each of these members' matrix as its X."""
        for member in members:
            matrix = matrices[member]
            probed = self.probe(member, Rows(matrix))
            rows, squares, probed_squares = self._totals[member]
            rows.fill_(len(matrix))
            torch.sum(matrix.square(), (0, 1), dtype=torch.float64, out=squares)
            torch.sum(probed.probed.square(), (0, 1), dtype=torch.float64, out=probed_squares)
            if for_update:
                self.add_product(member, probed, matrix.new_ones(len(matrix)))

    def products(self) -> list[Tensor]:
        """Return each member's product, which is all zeros for one without rows."""
        for member, started in enumerate(self._started):
            if member not in self._products:
                height = self._rank if started else self._columns
                self._products[member] = self._dampers.new_zeros(height, self._columns)
        return [self._products[member] for member in range(len(self._started))]

    def drop_products(self, member: int | None) -> None:
        """Forget the product of one member, or of all."""
        if member is None:
            self._products.clear()
        else:
            self._products.pop(member, None)

    def rescale(self, factor: Tensor | float) -> None:
        """Make the sums those of the rows times `factor`."""
        square = factor * factor
        for tensor in self._totals[:, 1:], *self._products.values():
            tensor.mul_(square)

    def damp_(self, matrices: Tensor) -> None:
        """Turn a stack of X (members, N, columns) into X̂."""
        if matrices.is_contiguous():
            matrices.baddbmm_(torch.bmm(matrices, self._dampers.mT), self._dampers, alpha=-1)
        else:  # a CPU multiplies a whole stack in one call only if the result is contiguous
            matrices.mT.baddbmm_(self._dampers.mT, torch.bmm(self._dampers, matrices.mT), alpha=-1)

    def start(self) -> None:
        """Fit the estimate of each member that has got its first rows to them. This waits for a GPU."""
        members = self._members_with_rows(started=False)
        if not members:
            return
        for member, rows in members.items():
            covariance = self._products[member].double() / rows
            trace = covariance.trace().reshape(1, 1)
            estimate = self._selected([member])
            weight = self._weights(torch.full_like(trace, rows))
            for _ in range(_FIRST_ITERATIONS if rows > self._rank else 1):
                estimate = estimate.updated(estimate.basis @ covariance, trace, weight)
            self._store([member], estimate)
            self._started[member] = True
        self._derive_factors()
        for member in members:
            probe = self._probes[member]
            self._products[member] = probe @ self._products[member]
            self._totals[member, 2].copy_((self._products[member] * probe).sum())

    def update(self) -> None:
        """Move the estimates toward the covariance of this step's rows. This waits for a GPU."""
        members = list(self._members_with_rows(started=True))
        if not members:
            return
        rows, squares, _ = _pick(self._totals, members)[..., None].unbind(1)
        probed = torch.stack([self._products[member] for member in members])
        product = probed / (_pick(self._probe_lengths, members) * rows[..., None])
        self._store(members, self._selected(members).updated(product, squares / rows, self._weights(rows)))
        self._derive_factors()

    def _members_with_rows(self, started: bool) -> dict[int, float]:
        """Return the number of rows of each member that has finite ones, and that has or has not started."""
        candidates = [member for member in self._products if self._started[member] == started]
        if not (candidates and self._rank):
            return {}
        totals = self._totals.tolist()
        usable = [member for member in candidates if totals[member][0] and math.isfinite(totals[member][1])]
        return {member: totals[member][0] for member in sorted(usable)}

    def _weights(self, rows: Tensor) -> Tensor:
        """Return the share in an estimate that each of these numbers of new rows gets."""
        if self._history_steps:
            return torch.full_like(rows, 1 / self._history_steps)
        return (-torch.expm1(-rows / _HISTORY_ROWS)).clamp(max=_LARGEST_WEIGHT)

    def _selected(self, members: list[int]) -> Covariance:
        return Covariance(*(_pick(part, members) for part in self._estimates))

    def _store(self, members: list[int], estimates: Covariance) -> None:
        if len(members) == len(self._started):
            self._estimates = Covariance(*(part.contiguous() for part in estimates))
            return
        for whole, new in zip(self._estimates, estimates, strict=True):
            torch._foreach_copy_([whole[member] for member in members], list(new))

    def states(self) -> list[dict[str, Tensor] | None]:
        """Return a copy of each member's estimate, or None for one that has not started."""
        parts = self._estimates._asdict()
        return [
            {name: part[member].clone() for name, part in parts.items()} if started else None
            for member, started in enumerate(self._started)
        ]

    def load_states(self, states: list[dict[str, Tensor] | None]) -> None:
        """Take over what `states` returned."""
        self._estimates = Covariance.initial(len(states), self._rank, self._columns, self._totals.device)
        for member, state in enumerate(states):
            if state is None:
                continue
            if state["basis"].shape != (self._rank, self._columns):
                raise ValueError(
                    f"a saved preconditioner has the rank and width {tuple(state['basis'].shape)}, but its layer needs "
                    f"{self._rank, self._columns}. Use the model, rank_in and rank_out that it was saved with."
                )
            for name, part in self._estimates._asdict().items():
                part[member].copy_(state[name])
        self._started = [state is not None for state in states]
        self._derive_factors()


def _pick(stack: Tensor, members: list[int]) -> Tensor:
    return stack if len(members) == len(stack) else torch.stack([stack[member] for member in members])
