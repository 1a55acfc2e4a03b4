"""The edit distance of 100,000 pairs that are already encoded, beside kaldialign."""

from timing import DEVICE, header, race

from asr.doctor.peers import OURS, edit_distance_contenders
from asr.doctor.sizes import Sizes


def main() -> None:
    times = race(edit_distance_contenders(DEVICE, Sizes(scored_pairs=100_000)), 3)
    ours = times[OURS]
    peer = times["kaldialign"]
    print(f"{header()}\n{ours:.1f} ms, kaldialign {peer:.0f} ms: {peer / ours:.1f}× as fast")


if __name__ == "__main__":
    main()
