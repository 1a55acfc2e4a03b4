"""Gets all ranks safely to the end of a step whose audio or features one of them cannot read."""

from collections.abc import Callable, Iterable, Iterator

from asr.data.batch import Batch
from asr.errors import UserError
from asr.parallel.ranks import Ranks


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
    """

    def __init__(self, micro_batches: Iterable[Batch], fillers_after: Callable[[int], Iterable[Batch]]) -> None:
        self._micro_batches = micro_batches
        self._fillers_after = fillers_after
        self.error: Exception | None = None

    def __iter__(self) -> Iterator[Batch]:
        read = 0
        try:
            for batch in self._micro_batches:
                read += 1
                yield batch
        except Exception as error:  # whatever it is, the steps so far are worth saving
            self.error = error
            yield from self._fillers_after(read)

    def error_of_any_rank(self, ranks: Ranks) -> Exception:
        """Return this rank's error, or else a copy of another's. All ranks must call this together."""
        own = None if self.error is None else portable(self.error)
        first = next(error for error in ranks.gather(own) if error is not None)
        return first if self.error is None else self.error


def portable(error: Exception) -> UserError | OSError:
    """Return an error with the same message and exit status that survives pickling, which a subclass might not."""
    return UserError(str(error)) if isinstance(error, UserError) else OSError(str(error))
