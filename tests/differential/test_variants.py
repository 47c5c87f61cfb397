"""A general variant gives what the same graph gives for exact shapes, and the same bits once it is specialized."""

import numpy as np

import tileweld as tw
from support.differential import seeds, specialize
from support.random_programs import RandomProgram, assert_close

DIMS = tw.Dim("n", max=300), tw.Dim("m", max=40)


def usable(seed):
    """A graph with Dims refuses a size that it needs at compile time, and lengths that break a guard."""
    for attempt in range(100):
        program = RandomProgram(seed * 100 + attempt)
        try:
            graph = program.graph(*DIMS)
        except tw.GraphError:
            continue
        if len(lengths := [pair for pair in program.lengths if takes(graph, program.feeds(*pair))]) > 3:
            return program, graph, lengths
    raise AssertionError("a hundred programs in a row were refused")


def takes(graph, feeds):
    try:
        tw.reference(graph, feeds)
    except tw.InputError as error:
        assert " needs " in str(error)
        return False
    return True


@seeds(quick=3, full=150)
def test_a_general_variant_gives_what_the_exact_shapes_give(seed, backend, poisoned, record_property):
    program, graph, lengths = usable(seed)
    with tw.compile(graph, backend) as varying:
        for n, m in lengths:
            feeds = program.feeds(n, m)
            with tw.compile(program.graph(n, m), backend) as exact:
                wanted = exact.run(feeds)
            for name, got in varying.run(feeds, to_host=bool(seed % 2)).items():
                assert_close(got, wanted[name], f"{name} at {n}, {m} of {program}")
    record_property("cases", len(lengths))


@seeds(quick=2, full=90)
def test_specializing_changes_no_bit(seed, backend, poisoned, record_property):
    program, graph, lengths = usable(5000 + seed)
    series = [program.feeds(*pair) for pair in lengths]
    with tw.compile(graph, backend) as varying:
        before = [varying.run(feeds) for feeds in series]
        for feeds in series[seed % 3 :: 3]:
            specialize(lambda feeds=feeds: varying.run(feeds))
        for pair, feeds, wanted in zip(lengths, series, before, strict=True):
            for name, got in varying.run(feeds, to_host=bool(seed % 2)).items():
                assert np.asarray(got).tobytes() == wanted[name].tobytes(), f"{name} at {pair} of {program}"
    record_property("cases", len(lengths))
