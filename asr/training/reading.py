"""Gets all ranks safely to the end of a step whose audio or features one of them cannot read."""

from collections.abc import Callable, Iterable, Iterator
from itertools import count

from asr.data.batch import Batch
from asr.errors import UserError
from asr.parallel.model import ParallelModel


class StepNotTaken(Exception):
    """A step's data could not be read, and the trainer stands as it did before that step.

    Attributes:
        cause: What the reading raised.
    """

    def __init__(self, cause: Exception) -> None:
        super().__init__(str(cause))
        self.cause = cause


class GuardedReading:
    """One rank's micro-batches of one step. An error in reading them is kept in `error` instead of being raised.

    The other ranks would hang in their collectives if this one left the step. So it goes on with fillers, and the ranks
    learn of the error together, before the optimizer changes anything.

    Args:
        micro_batches: The step's micro-batches, which are read as they are asked for.
        fillers_after: Returns the fillers that complete the step, given the number of micro-batches that were read.
        parallel: The model's layout over the ranks.
    """

    def __init__(
        self, micro_batches: Iterable[Batch], fillers_after: Callable[[int], Iterable[Batch]], parallel: ParallelModel
    ) -> None:
        self._micro_batches = iter(micro_batches)
        self._fillers_after = fillers_after
        self._ranks = parallel.ranks
        self._ranks_share_batches = parallel.data_parallel_size < parallel.ranks.count
        self.error: Exception | None = None

    def __iter__(self) -> Iterator[Batch]:
        for read in count():
            batch = self._read_next()
            if self._must_give_up():
                yield from self._fillers_after(read)
                return
            if batch is None:
                return
            yield batch

    def _read_next(self) -> Batch | None:
        try:
            return next(self._micro_batches, None)
        except Exception as error:  # whatever it is, the steps so far are worth saving
            self.error = error
            return None

    def _must_give_up(self) -> bool:
        failures = int(self.error is not None)
        # Tensor-parallel ranks exchange activations, so one cannot run a filler while another runs the real batch.
        if self._ranks_share_batches:
            (failures,) = self._ranks.add_up(failures)
        return failures > 0

    def error_of_any_rank(self) -> Exception:
        """Return this rank's error, or else a copy of another's. All ranks must call this together."""
        own = None if self.error is None else portable(self.error)
        first = next(error for error in self._ranks.gather(own) if error is not None)
        return first if self.error is None else self.error


def portable(error: Exception) -> UserError | OSError:
    """Return an error with the same message and exit status that survives pickling, which a subclass might not."""
    return UserError(str(error)) if isinstance(error, UserError) else OSError(str(error))
