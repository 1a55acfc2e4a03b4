"""One training step of MLPerf's RNN-T, beside stock torch and torchaudio."""

from functools import partial

from timing import DEVICE, ON_GPU, header, race

from asr.doctor.sizes import Sizes
from asr.doctor.whole_step import Step, our_step, random_batch, stock_step
from asr.kernel_choice.measuring import milliseconds

SIZES = Sizes() if ON_GPU else Sizes(width=128, frames=25)


def throughput_on_new_shapes(step: Step, utterances: int) -> float:
    """Return utterances per second over batches whose size and length were never seen before, as in training."""
    offsets = sorted(range(-9, 10, 2) if ON_GPU else (-1, 1), key=abs, reverse=True)
    batches = [random_batch(utterances + offset, SIZES.frames - offset, SIZES.classes, DEVICE) for offset in offsets]

    def take_steps() -> None:
        for batch in batches:
            step(batch)

    return 1e3 * utterances * len(batches) / milliseconds(take_steps, DEVICE)


def main() -> None:
    print(f"{header()}; LSTMs of {SIZES.width}, up to {SIZES.frames} frames")
    steps = {
        "ours": our_step(DEVICE, SIZES),
        "dropout": our_step(DEVICE, SIZES, dropout=True),
        "stock": stock_step(DEVICE, SIZES),
    }
    for utterances in (192, 64) if ON_GPU else (4,):
        batch = random_batch(utterances, SIZES.frames, SIZES.classes, DEVICE)
        times = race({name: partial(step, batch) for name, step in steps.items()}, 7)
        print(
            f"whole step, {utterances} utterances: {times['ours']:.1f} ms, "
            f"stock torch {times['stock']:.1f} ms: {times['stock'] / times['ours']:.2f}× as fast"
        )
        print(f"  with MLPerf's dropout: {times['dropout']:.1f} ms: {times['stock'] / times['dropout']:.2f}× as fast")
        ours = throughput_on_new_shapes(steps["dropout"], utterances)
        stock = throughput_on_new_shapes(steps["stock"], utterances)
        print(
            f"  and a new shape at each step: {ours:,.0f} utterances a second, "
            f"stock torch {stock:,.0f}: {ours / stock:.2f}× as fast"
        )


if __name__ == "__main__":
    main()
