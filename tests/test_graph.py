import networkx as nx
from hypothesis import given
from hypothesis import strategies as st

from graphprof.core.forest import Forest
from graphprof.core.graph import Dag
from graphprof.core.recording import NO_PARENT, Node, Weight
from graphprof.core.weights import WeightSums

SIZE = 8
NODES = st.integers(0, SIZE - 1)
EDGES = st.lists(st.tuples(NODES, NODES), max_size=16)


def declaring(edges):
    return [Node(str(node), "Model", tuple(b for a, b in edges if a == node)) for node in range(SIZE)]


@given(EDGES, EDGES)
def test_only_edges_in_a_cycle_are_set_aside_and_declarations_before_calls(declared, calls):
    dag = Dag(declaring(declared), calls)
    assert sorted([*dag.edges, *dag.cycles]) == sorted({*declared, *calls})
    assert all(dag.top_down.index(a) < dag.top_down.index(b) for a, b in dag.edges)
    for a, b in dag.cycles:
        assert nx.has_path(nx.DiGraph(calls if (a, b) in calls else calls + declared), b, a)


@given(EDGES, st.lists(st.lists(NODES, min_size=1, max_size=3), max_size=10), st.sets(NODES, min_size=1))
def test_each_weight_below_some_nodes_counts_once(declared, holders, nodes):
    dag = Dag(declaring(declared))
    weights = [Weight(("w",) * len(own), tuple(own), "frozen", "", 1 << at, 0) for at, own in enumerate(holders)]
    graph = nx.DiGraph(dag.edges)
    graph.add_nodes_from(nodes)
    below = nodes.union(*(nx.descendants(graph, node) for node in nodes))
    expected = sum(weight.elements for weight in weights if below.intersection(weight.nodes))
    assert WeightSums(weights, dag).below(list(nodes), "params") == expected


@given(st.tuples(*(st.integers(NO_PARENT, member - 1) for member in range(SIZE))), st.sets(NODES))
def test_a_forest_knows_what_is_nested(parents, members):
    graph = nx.DiGraph((parent, member) for member, parent in enumerate(parents))
    nested = set().union(*(nx.descendants(graph, member) for member in members))
    assert Forest(parents).outermost(list(members)) == sorted(members - nested)
    assert Forest(parents).subtrees(members) == sorted(members | nested)
