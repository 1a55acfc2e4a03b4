"""The recurrence in Triton: one launch takes every layer through a chunk of steps.

A task is one step of one layer for a tile of utterances and units: the product with the recurrent weights, then
the cell. Programs draw tasks from a counter in the order of their steps, and a task waits only for the step before
it. That step's tasks were drawn earlier, by programs that are already running. So the launch ends however few of its
programs the GPU runs at once.
"""

import triton
import triton.language as tl

COUNTER_STRIDE = tl.constexpr(32)  # a cache line for each, since many programs poll them


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    return 2 * tl.sigmoid(2 * x) - 1


@triton.jit
def _tile(ROWS: tl.constexpr, UNITS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Return each element's row and unit. A thread gets four neighbours in every dtype, so all have one layout."""
    element = tl.arange(0, ROWS * UNITS)
    return element // UNITS, tl.max_contiguous(element % UNITS, 4)


@triton.jit
def _place(
    task: tl.tensor, first_layer: int, layers: int, busy_tiles: int, GROUPS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Return a task's group of units, its tile of utterances, its layer, and the number of the chunk's steps before."""
    turn = task // GROUPS // busy_tiles
    return task % GROUPS, task // GROUPS % busy_tiles, first_layer + turn % layers, turn // layers


@triton.jit
def _first_rows(starts: tl.tensor, t: tl.tensor, steps: int) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Return the first packed row of each of the steps t - 1 to t + 2."""
    before = tl.load(starts + tl.maximum(t - 1, 0))
    start = tl.load(starts + t)
    return before, start, tl.load(starts + t + 1), tl.load(starts + tl.minimum(t + 2, steps))


@triton.jit
def _like_loads(x: tl.tensor, places: tl.tensor, never: tl.tensor) -> tl.tensor:
    """Flatten `x`, and give it the layout of a load from `places`. The mask `never` must be false everywhere.

    Without this load of nothing, Triton would convert every loaded tensor to the product's layout, which is slower.
    """
    return x.reshape(places.shape) + tl.load(places, never, 0)


@triton.jit
def _wait(counter: tl.tensor, target: tl.tensor) -> None:
    while tl.atomic_add(counter, 0, sem="acquire") < target:
        pass
    tl.debug_barrier()


@triton.jit
def _signal(counter: tl.tensor) -> None:
    tl.debug_barrier()  # one thread counts, after all have stored
    tl.atomic_add(counter, 1, sem="release")


@triton.jit
def _product(
    left: tl.tensor, left_row: tl.tensor, wanted: tl.tensor, right: tl.tensor, right_row: tl.tensor,
    INNER: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Compute a tile of left @ right.T, with zeros after the first `wanted` rows."""
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    rows = tl.arange(0, ROWS)[:, None]
    inner = tl.arange(0, DEPTH)[None, :]
    lefts = left + left_row.to(tl.int64) * INNER + (rows * INNER + inner)
    rights = right + right_row.to(tl.int64) * INNER + (tl.arange(0, COLUMNS)[:, None] * INNER + inner)
    for k in range(0, tl.where(wanted > 0, INNER, 0), DEPTH):
        a = tl.load(lefts + k, rows < wanted, 0)
        b = tl.load(rights + k)
        total = tl.dot(a, b.T, total, input_precision="tf32x3")
    return tl.where(rows < wanted, total, 0)


@triton.jit(do_not_specialize=["rows", "steps", "tiles", "tick", "first_layer", "layers", "busy_tiles", "chunk"])
def forward_steps(
    weights: tl.tensor, previous: tl.tensor, gates: tl.tensor, cells: tl.tensor,
    outputs: tl.tensor, keep: tl.tensor | None, scale: float, starts: tl.tensor, tickets: tl.tensor,
    finished: tl.tensor, rows: int, steps: int, tiles: int, tick: int, first_layer: int, layers: int,
    busy_tiles: int, chunk: int,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, UNITS: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    """Layer l takes chunk `tick` - l. `gates` holds the input's products at first, and the activations afterwards.

    `previous` gets each step's output in the rows of the next step, and `outputs` gets it after dropout.
    """
    GROUPS: tl.constexpr = WIDTH // UNITS
    row, unit = _tile(ROWS, UNITS)
    task = tl.atomic_add(tickets + tick, 1, sem="relaxed")
    while task < chunk * layers * busy_tiles * GROUPS:
        group, tile, layer, done = _place(task, first_layer, layers, busy_tiles, GROUPS)
        t = tl.minimum((tick - layer) * chunk + done, steps)
        before, start, after, end = _first_rows(starts, t, steps)
        count = after - start - tile * ROWS
        if count > 0:
            first = layer * rows + tile * ROWS
            real = row < count
            here = (first + start).to(tl.int64) * WIDTH + group * UNITS + (row * WIDTH + unit)
            gate = gates + (first + start).to(tl.int64) * (4 * WIDTH) + group * UNITS + (row * 4 * WIDTH + unit)
            i = tl.load(gate, real)
            f = tl.load(gate + WIDTH, real)
            g = tl.load(gate + 2 * WIDTH, real)
            o = tl.load(gate + 3 * WIDTH, real)
            if keep is not None:
                kept = tl.load(keep + here, real)

            counter = finished + ((layer * steps + t) * tiles + tile) * COUNTER_STRIDE
            _wait(counter - tl.where(t > 0, tiles * COUNTER_STRIDE, 0), tl.where(t > 0, GROUPS, 0))
            c = tl.load(cells + here + (before - start).to(tl.int64) * WIDTH, real & (t > 0), 0)
            total = _product(
                previous, first + start, tl.where(t > 0, count, 0), weights, (layer * GROUPS + group) * 4 * UNITS,
                WIDTH, ROWS, 4 * UNITS, DEPTH,
            )  # fmt: skip
            even, odd = total.reshape(ROWS, 2, 2, UNITS).permute(0, 3, 1, 2).split()
            to_i, to_g = even.split()
            to_f, to_o = odd.split()
            i = tl.sigmoid(_like_loads(to_i, cells + here, row < -count) + i)
            f = tl.sigmoid(_like_loads(to_f, cells + here, row < -count) + f)
            g = _tanh(_like_loads(to_g, cells + here, row < -count) + g)
            o = tl.sigmoid(_like_loads(to_o, cells + here, row < -count) + o)
            c = f * c + i * g
            h = o * _tanh(c)
            tl.store(previous + here + (after - start).to(tl.int64) * WIDTH, h, row < end - after - tile * ROWS)
            tl.store(cells + here, c, real)
            _signal(counter)

            if keep is not None:
                h = tl.where(kept, h * scale, 0)
            tl.store(outputs + here, h, real)
            tl.store(gate, i, real)
            tl.store(gate + WIDTH, f, real)
            tl.store(gate + 2 * WIDTH, g, real)
            tl.store(gate + 3 * WIDTH, o, real)
        task = tl.atomic_add(tickets + tick, 1, sem="relaxed")


@triton.jit(do_not_specialize=["rows", "steps", "tiles", "tick", "first_layer", "layers", "busy_tiles", "chunk"])
def backward_steps(
    weights: tl.tensor, grad_gates: tl.tensor, gates: tl.tensor, cells: tl.tensor,
    grad_outputs: tl.tensor, grad_cells: tl.tensor, keep: tl.tensor | None, scale: float, starts: tl.tensor,
    tickets: tl.tensor, finished: tl.tensor, rows: int, steps: int, tiles: int, tick: int, first_layer: int,
    layers: int, busy_tiles: int, chunk: int,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, UNITS: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    """Layer l takes chunk `tick` - l from its end. `grad_cells` carries the cell state's gradient between steps."""
    GROUPS: tl.constexpr = WIDTH // UNITS
    row, unit = _tile(ROWS, UNITS)
    task = tl.atomic_add(tickets + tick, 1, sem="relaxed")
    while task < chunk * layers * busy_tiles * GROUPS:
        group, tile, layer, done = _place(task, first_layer, layers, busy_tiles, GROUPS)
        t = tl.minimum((tick - layer + 1) * chunk - 1 - done, steps)
        before, start, after, end = _first_rows(starts, t, steps)
        count = after - start - tile * ROWS
        going_on = end - after - tile * ROWS
        if count > 0:
            first = layer * rows + tile * ROWS
            real = row < count
            here = (first + start).to(tl.int64) * WIDTH + group * UNITS + (row * WIDTH + unit)
            gate = (first + start).to(tl.int64) * (4 * WIDTH) + group * UNITS + (row * 4 * WIDTH + unit)
            i = tl.load(gates + gate, real)
            f = tl.load(gates + gate + WIDTH, real)
            g = tl.load(gates + gate + 2 * WIDTH, real)
            o = tl.load(gates + gate + 3 * WIDTH, real)
            c = tl.load(cells + here, real)
            c_before = tl.load(cells + here + (before - start).to(tl.int64) * WIDTH, real & (t > 0), 0)
            grad_h = tl.load(grad_outputs + here, real).to(tl.float32)
            if keep is not None:
                grad_h = tl.where(tl.load(keep + here, real), grad_h * scale, 0)

            counter = finished + ((layer * steps + t) * tiles + tile) * COUNTER_STRIDE
            later = going_on > 0
            _wait(counter + tl.where(later, tiles * COUNTER_STRIDE, 0), tl.where(later, GROUPS, 0))
            carried = grad_cells + ((layer * tiles + tile) * ROWS + row) * WIDTH + group * UNITS + unit
            grad_c = tl.load(carried, row < going_on, 0)
            total = _product(
                grad_gates, first + after, going_on, weights, layer * WIDTH + group * UNITS,
                4 * WIDTH, ROWS, UNITS, DEPTH,
            )  # fmt: skip
            grad_h += _like_loads(total, cells + here, row < -count)
            i = i.to(tl.float32)
            f = f.to(tl.float32)
            g = g.to(tl.float32)
            o = o.to(tl.float32)
            squashed = _tanh(c)
            grad_c += grad_h * o * (1 - squashed * squashed)
            tl.store(grad_gates + gate, grad_c * g * i * (1 - i), real)
            tl.store(grad_gates + gate + WIDTH, grad_c * c_before * f * (1 - f), real)
            tl.store(grad_gates + gate + 2 * WIDTH, grad_c * i * (1 - g * g), real)
            tl.store(grad_gates + gate + 3 * WIDTH, grad_h * squashed * o * (1 - o), real)
            tl.store(carried, grad_c * f, real)
            _signal(counter)
        task = tl.atomic_add(tickets + tick, 1, sem="relaxed")
