"""Each result at a bucket is that of the same graph compiled for its exact shapes."""

import tileweld as tw
from support.differential import seeds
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
def test_a_bucket_gives_what_the_exact_shapes_give(seed, backend, poisoned, record_property):
    program, graph, lengths = usable(seed)
    with tw.compile(graph, backend) as varying:
        for n, m in lengths:
            feeds = program.feeds(n, m)
            with tw.compile(program.graph(n, m), backend) as exact:
                wanted = exact.run(feeds)
            for name, got in varying.run(feeds, to_host=bool(seed % 2)).items():
                assert_close(got, wanted[name], f"{name} at {n}, {m} of {program}")
    record_property("cases", len(lengths))
