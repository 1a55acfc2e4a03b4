"""The layout of a denominator graph for the Triton kernels."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from lfmmi_support import graph_with_hubs

from asr.ops.lfmmi.gpu_slices import FEW, MANY, divide, lay_out


def walk(slices, schedule):
    """Read the tables as the kernel does. Return the arcs of each group, and the tiles of each program."""
    arcs_of_group = {}
    tiles_of_program = np.zeros(len(schedule) // 2, int)
    for place in range(len(schedule) - 1):
        rows = MANY if place % 2 else FEW
        for index in range(schedule[place], schedule[place + 1]):
            begin, end = slices.tiles[index]
            tiles_of_program[place // 2] += end - begin
            arcs = slices.first[begin * MANY * FEW : end * MANY * FEW].reshape(-1, rows)
            for group, column in zip(slices.groups[index, :rows], arcs.T, strict=True):
                if group >= 0:
                    assert group not in arcs_of_group
                    arcs_of_group[group] = column[column != 0].tolist()
    return arcs_of_group, tiles_of_program


def laid_out(sizes, programs):
    """Arcs are numbered from 1, since padding is 0."""
    group_of_arc = np.random.default_rng(0).permutation(np.repeat(np.arange(len(sizes)), sizes))
    numbers = np.arange(1, len(group_of_arc) + 1)
    division = divide(group_of_arc, len(sizes), programs)
    slices = lay_out(group_of_arc, len(sizes), numbers, numbers, numbers, division)
    return group_of_arc, *walk(slices, division.schedule())


@given(st.lists(st.integers(0, 9) | st.integers(0, 200), min_size=1, max_size=120), st.sampled_from([1, 3, 132]))
def test_each_group_is_summed_once_with_all_its_arcs(sizes, programs):
    group_of_arc, arcs_of_group, tiles_of_program = laid_out(sizes, programs)
    assert arcs_of_group == {group: (np.flatnonzero(group_of_arc == group) + 1).tolist() for group in range(len(sizes))}
    assert len(tiles_of_program) <= programs


def test_a_long_tail_of_degrees_leaves_the_busiest_program_near_an_even_share():
    sizes = np.minimum(207, 4 * (1 + np.random.default_rng(0).pareto(1.3, 8600))).astype(int)
    *_, tiles_of_program = laid_out(sizes, 132)
    even_share = sizes.sum() / (MANY * FEW) / 132
    assert tiles_of_program.max() < 2 * even_share < sizes.max() / FEW / 3


def test_the_graph_of_the_kernel_tests_has_both_kinds_of_slice():
    graph = graph_with_hubs()
    for state in graph.source, graph.target:
        for programs in 1, 3:
            division = divide(state, graph.states, programs)
            assert 0 < division.deep_slices < len(division.program_of_slice)
