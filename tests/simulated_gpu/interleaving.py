"""Runs the programs of a launch side by side, switching between them at random at each access to memory.

The plain interpreter runs one program after another, so none ever has to wait for another. Here each is a thread, of
which one runs at a time. This tests how programs wait for each other, but not weak memory order.
"""

import random
import threading
from collections import deque
from contextlib import contextmanager
from typing import NamedTuple

_POLLS_OF_A_STUCK_PROGRAM = 3  # in a row, and with no write by anyone in between


class Deadlock(Exception):
    """Every resident program waits for something that none of them will write."""


class _Abandoned(BaseException):
    """Ends a program after another has failed."""


class Plan(NamedTuple):
    seed: int = 0
    resident: int | None = None  # how many programs the GPU holds at once; None for all


plan = None


@contextmanager
def interleaved(seed, resident=None):
    """Run the programs of every launch inside the block side by side, at most `resident` of them at a time."""
    global plan
    before = plan
    plan = Plan(seed, resident)
    try:
        yield
    finally:
        plan = before


class _Program:
    def __init__(self, index, speed):
        self.index = index
        self.speed = speed  # its relative chance of the next turn, so that some programs get well ahead
        self.polls = 0
        self.turn = threading.Semaphore(0)


class Scheduler:
    """Runs one launch. `select(index)` makes a program the interpreter's current one, and `body()` runs it."""

    def __init__(self, plan, indices, select, body):
        self._draw = random.Random(plan.seed)
        self._room = plan.resident or len(indices)
        self._queued = deque(indices)
        self._select = select
        self._body = body
        self._resident = []
        self._running = None
        self._error = None
        self._done = threading.Semaphore(0)

    def run(self):
        self._admit()
        self._pass_turn()
        self._done.acquire()
        if self._error is not None:
            raise self._error

    def before_access(self, writes, polls):
        """Give the turn to any resident program. The running program calls this, and it returns at its next turn."""
        program = self._running
        program.polls = program.polls + 1 if polls else 0
        if all(each.polls > _POLLS_OF_A_STUCK_PROGRAM for each in self._resident):
            self._error = Deadlock(f"{len(self._resident)} programs wait, and {len(self._queued)} cannot start")
            raise _Abandoned
        self._pass_turn()
        self._await_turn(program)
        if writes:
            for each in self._resident:
                each.polls = 0

    def _admit(self):
        while self._queued and len(self._resident) < self._room and self._error is None:
            program = _Program(self._queued.popleft(), self._draw.choice([1, 2, 8]))
            self._resident.append(program)
            threading.Thread(target=self._run_program, args=(program,), daemon=True).start()

    def _pass_turn(self):
        if not self._resident:
            self._done.release()
            return
        [self._running] = self._draw.choices(self._resident, [program.speed for program in self._resident])
        self._running.turn.release()

    def _await_turn(self, program):
        program.turn.acquire()
        if self._error is not None:
            raise _Abandoned
        self._select(program.index)

    def _run_program(self, program):
        try:
            self._await_turn(program)
            self._body()
        except _Abandoned:
            pass
        except Exception as error:
            self._error = error
        self._resident.remove(program)
        self._admit()
        self._pass_turn()
