"""The `parallel` section of a run's settings."""

from dataclasses import dataclass

from asr.errors import SettingError, UserError, check_choice, check_fields


@dataclass(frozen=True)
class ParallelSettings:
    """How training is spread over several processes, which are called ranks.

    Attributes:
        layout: How the ranks share the work: `single`, `ddp`, `fsdp`, `tp` or `hybrid`. `parallel=NAME` sets it.
        processes: The number of ranks to start. If it is unset, there is one for each GPU, or on a CPU the fewest that
            the layout needs. Under your own torchrun, leave it unset.
        tensor_ranks: With `hybrid`, the number of ranks that split each layer between them. If it is unset, it is 2.
        timeout: The seconds that a rank waits for the others during training before it gives up.
    """

    layout: str = "single"
    processes: int | None = None
    tensor_ranks: int | None = None
    timeout: float = 600.0

    def __post_init__(self) -> None:
        check_choice("layout", self.layout, "single", "ddp", "fsdp", "tp", "hybrid")
        check_fields(self, "processes tensor_ranks timeout", 1)
        if self.layout == "single" and self.processes not in (None, 1):
            raise SettingError("processes", self.processes, "1, unless you add parallel=ddp, fsdp, tp or hybrid")
        if self.layout != "hybrid" and self.tensor_ranks is not None:
            raise SettingError("tensor_ranks", self.tensor_ranks, "null, unless parallel=hybrid")
        if self.processes and self.tensor_ranks and self.processes % self.tensor_ranks:
            raise SettingError("tensor_ranks", self.tensor_ranks, f"a divisor of parallel.processes={self.processes}")

    @property
    def splits_layers(self) -> bool:
        """Whether the layout uses tensor parallelism."""
        return self.layout in ("tp", "hybrid")

    def grid(self, ranks: int) -> tuple[int, int]:
        """Return the data-parallel size and the tensor-parallel size, whose product is `ranks`."""
        tensor_parallel_size = {"tp": ranks, "hybrid": self.tensor_ranks or min(2, ranks)}.get(self.layout, 1)
        if ranks % tensor_parallel_size:
            raise UserError(
                f"parallel=hybrid cannot put {ranks} ranks into groups of {tensor_parallel_size}. Change "
                "parallel.processes, or set parallel.tensor_ranks to a divisor."
            )
        return ranks // tensor_parallel_size, tensor_parallel_size
