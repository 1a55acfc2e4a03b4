"""Block sizes that suit the interpreter, whose time goes by the number of programs far more than by their size."""

import sys

from simulated_gpu import settings


def _lstm_tiles(dtype, device):
    """With these tiles, a narrow LSTM need not be widened to 128 units."""
    from asr.ops.lstm.gpu_tiles import Tile, Tiles

    tile = Tile(rows=16, units=16, depth=16, warps=4, stages=1, programs=1)
    return Tiles(tile, tile)


# For each module of the product, the globals to replace.
LARGE_BLOCKS = {
    "asr.ops.lfmmi.gpu_slices": {"MANY": 256, "FEW": 16},
    "asr.ops.lstm.gpu": {"ALIGNMENT": 16, "tiles_for": _lstm_tiles},
    "asr.ops.resample.gpu": {"_BLOCK": 32768},
    "asr.ops.update.gpu": {"BLOCK": 16384},
}
_shipped = {}


def apply():
    """Give the modules that are imported the large or the shipped sizes, as the settings say."""
    for name, large in LARGE_BLOCKS.items():
        module = sys.modules.get(name)
        if module is None:
            continue
        if name not in _shipped:
            _shipped[name] = {key: getattr(module, key) for key in large}
        vars(module).update(large if settings.current().large_blocks else _shipped[name])
