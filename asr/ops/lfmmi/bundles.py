"""A denominator graph's arcs, bundled by their target state and their pdf.

All arcs of a bundle emit the same pdf, so a frame multiplies by that pdf's likelihood once for the bundle instead of
once for each arc. In a chain graph a state has about two bundles, and ten or more arcs.
"""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from asr.ops.lfmmi.graph import Graph


class Bundles(NamedTuple):
    """A graph's arcs, and the bundles that they belong to."""

    arc_source: NDArray  # this and the next two have a value for each arc, sorted by the source
    arc_bundle: NDArray
    arc_probability: NDArray
    target: NDArray  # this and the next have a value for each bundle, sorted by the target
    pdf: NDArray


def bundles_of(graph: Graph) -> Bundles:
    """Return a graph's bundles, which are computed once and then kept with the graph."""
    if "bundles" not in graph._derived:
        order = np.argsort(graph.source, kind="stable")
        pdfs = max(1, graph.pdfs)
        keys, arc_bundle = np.unique(graph.target.astype(np.int64) * pdfs + graph.pdf, return_inverse=True)
        graph._derived["bundles"] = Bundles(
            arc_source=graph.source[order],
            arc_bundle=arc_bundle[order].astype(np.int32),
            arc_probability=np.exp(graph.weight[order], dtype=np.float64),
            target=(keys // pdfs).astype(np.int32),
            pdf=(keys % pdfs).astype(np.int32),
        )
    bundles: Bundles = graph._derived["bundles"]
    return bundles
