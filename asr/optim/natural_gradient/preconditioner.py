"""The preconditioners of one side, inputs or outputs, of several layers of one shape.

A step needs only sums over the rows X. They add up over micro-batches and ranks, so no row is kept.
"""

import math

import torch
from torch import Tensor

from asr.optim.natural_gradient.covariance import Covariance

_HISTORY_ROWS = 2000
_LARGEST_WEIGHT = 0.9  # of one step's rows in the estimate
_FIRST_ITERATIONS = 3


class Preconditioners:
    """Maps the rows X of each member to X̂ = X − X Rᵀ diag(e) R, and finds the factor ‖X‖ / ‖X̂‖.

    R is the basis of the member's `Covariance`, and e is its damping. With the probe B = diag(√(2e − e²)) R,
    ‖X̂‖² = ‖X‖² − ‖X Bᵀ‖². A member that has not yet started leaves its rows as they are.

    Args:
        count: The number of members.
        rank: The rank of each member's estimate.
        columns: The width of the rows.
        like: A tensor on the device and of the dtype to compute in.
        history_steps: The estimates remember about this many updates. If it is None, they remember 2,000 rows.
    """

    def __init__(self, count: int, rank: int, columns: int, like: Tensor, history_steps: int | None) -> None:
        self._rank = min(rank, columns - 1)
        self._columns = columns
        self._dtype = like.dtype
        self._history_steps = history_steps
        self._started = [False] * count
        self._estimates = Covariance.initial(count, self._rank, columns, like.device)
        self._totals = like.new_zeros(count, 3, dtype=torch.float64)  # N, ‖X‖² and ‖X Bᵀ‖²
        self._products: dict[int, Tensor] = {}  # B XᵀX, or the whole XᵀX of a member that has not started
        self._derive_factors()

    def _derive_factors(self) -> None:
        started = self._totals.new_zeros(len(self._started), 1)
        for member, has_started in enumerate(self._started):
            started[member].fill_(has_started)
        damping = self._estimates.damping() * started
        self._probe_lengths = (damping * (2 - damping)).sqrt()[..., None]
        self._probes = (self._probe_lengths * self._estimates.basis).to(self._dtype).unbind()
        self._dampers = (damping.sqrt()[..., None] * self._estimates.basis).to(self._dtype)
        self._least_kept = (1 - damping.amax(1)).square() if self._rank else 1.0

    def add(self, member: int, rows: Tensor, real: Tensor | None, for_update: bool) -> Tensor:
        """Add some rows (N, columns) to a member's sums, and return the mask of those that counted.

        Args:
            member: The place of the rows' layer among the members.
            rows: The rows. If they are one column short, that column is a bias's, and holds ones.
            real: A mask (N) of the rows that count. If it is None, those count that are not all zeros.
            for_update: Whether to keep the larger sums too, which `start` and `update` need.
        """
        rows = rows.to(self._dtype)
        probe = self._probes[member]
        has_ones = rows.shape[1] < self._columns
        squares = torch.linalg.vector_norm(rows, dim=1).square_()
        projected = torch.addmm(probe[:, -1], rows, probe[:, :-1].T) if has_ones else rows @ probe.T
        if real is None:
            real = squares != 0
        else:
            squares = squares.add_(has_ones).mul_(real)
            projected.mul_(real[:, None])
        if for_update:
            self._add_product(member, rows, real, projected)
        self._totals[member].add_(torch.stack([real.sum(dtype=self._dtype), squares.sum(), projected.square_().sum()]))
        return real

    def _add_product(self, member: int, rows: Tensor, real: Tensor, projected: Tensor) -> None:
        has_ones = rows.shape[1] < self._columns
        if self._started[member]:
            left = projected
        else:
            left = torch.nn.functional.pad(rows, (0, int(has_ones)), value=1) * real[:, None]
        product = self._product(member)
        product[:, : rows.shape[1]].addmm_(left.T, rows)
        if has_ones:
            product[:, -1].add_(left.sum(0))

    def _product(self, member: int) -> Tensor:
        if member not in self._products:
            height = self._rank if self._started[member] else self._columns
            self._products[member] = self._dampers.new_zeros(height, self._columns)
        return self._products[member]

    def sums(self, for_update: bool) -> list[Tensor]:
        """Return the tensors that hold the sums. Their shapes are the same on every rank."""
        members = range(len(self._started)) if for_update else ()
        return [self._totals, *map(self._product, members)]

    def rescale(self, factor: Tensor | float) -> None:
        """Make the sums those of the rows times `factor`."""
        square = factor * factor
        for tensor in self._totals[:, 1:], *self._products.values():
            tensor.mul_(square)

    def clear(self, member: int | None = None) -> None:
        """Forget the rows of one member, or of all."""
        if member is None:
            self._totals.zero_()
            self._products.clear()
        else:
            self._totals[member].zero_()
            self._products.pop(member, None)

    def damp_rows(self, matrices: Tensor) -> Tensor:
        """Return X̂ for a stack of X (count, N, columns)."""
        return torch.baddbmm(matrices, matrices @ self._dampers.mT, self._dampers, alpha=-1)

    def damp_columns(self, matrices: Tensor) -> Tensor:
        """Return X̂ᵀ for a stack of Xᵀ (count, columns, N)."""
        return torch.baddbmm(matrices, self._dampers.mT, self._dampers @ matrices, alpha=-1)

    def gains(self) -> Tensor:
        """Return each member's ‖X‖ / ‖X̂‖, which is 1 without rows and NaN if they were not finite."""
        _, whole, removed = self._totals.unbind(1)
        kept = (1 - removed / whole).clamp(min=self._least_kept)  # only rounding could leave less
        return kept.rsqrt().masked_fill_(whole == 0, 1)

    def start(self) -> None:
        """Fit the estimate of each member that has got its first rows to them. This waits for a GPU."""
        members = self._members_with_rows(started=False)
        if not members:
            return
        for member, rows in members.items():
            covariance = self._products[member].double() / rows
            trace = covariance.trace().reshape(1, 1)
            estimate = self._selected([member])
            for _ in range(_FIRST_ITERATIONS if rows > self._rank else 1):
                estimate = estimate.updated(estimate.basis @ covariance, trace, self._weights([member]))
            self._store([member], estimate)
            self._started[member] = True
        self._derive_factors()
        for member in members:
            probe = self._probes[member]
            self._products[member] = probe @ self._products[member]
            self._totals[member, 2] = (self._products[member] * probe).sum()

    def update(self) -> None:
        """Move the estimates toward the covariance of this step's rows. This waits for a GPU."""
        members = list(self._members_with_rows(started=True))
        if not members:
            return
        rows, squares, _ = _pick(self._totals, members)[..., None].unbind(1)
        probed = torch.stack([self._products[member] for member in members]).double()
        product = probed / (_pick(self._probe_lengths, members) * rows[..., None])
        self._store(members, self._selected(members).updated(product, squares / rows, self._weights(members)))
        self._derive_factors()

    def _members_with_rows(self, started: bool) -> dict[int, float]:
        """Return the number of rows of each member that has finite ones, and that has or has not started."""
        candidates = [member for member in self._products if self._started[member] == started]
        if not (candidates and self._rank):
            return {}
        totals = self._totals.tolist()
        usable = [member for member in candidates if totals[member][0] and math.isfinite(totals[member][1])]
        return {member: totals[member][0] for member in sorted(usable)}

    def _weights(self, members: list[int]) -> Tensor:
        """Return the share (members, 1) that this step's rows get in the estimates."""
        rows = _pick(self._totals, members)[:, :1]
        if self._history_steps:
            return torch.full_like(rows, 1 / self._history_steps)
        return (-torch.expm1(-rows / _HISTORY_ROWS)).clamp(max=_LARGEST_WEIGHT)

    def _selected(self, members: list[int]) -> Covariance:
        return Covariance(*(_pick(part, members) for part in self._estimates))

    def _store(self, members: list[int], estimates: Covariance) -> None:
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
        """Take over what `states` returned, and forget any rows."""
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
        self.clear()


def _pick(stack: Tensor, members: list[int]) -> Tensor:
    return stack if len(members) == len(stack) else torch.stack([stack[member] for member in members])
