"""Graphs that the collate function joins into one, with their indices offset."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import dpgrad
from tests.data.joined import assert_exact_when_collated, private, step, whole_sum
from tests.oracle import DEVICE

# The numbers of nodes and of edges. Some graphs have no edges, and some batches as many edges as nodes.
SIZES = ((3, 4), (1, 0), (4, 3), (2, 2), (5, 7), (3, 0), (2, 1), (4, 4))
RINGS = ((3, 3),) * 8


def reals(*shape):
    return torch.randn(*shape, dtype=torch.float64)


def graphs(sizes=SIZES):
    return [
        {
            "x": reals(nodes, 4),
            "edge_index": torch.randint(nodes, (2, edges)),
            "edge_attr": reals(edges, 2).abs(),
            "y": torch.randint(3, (1,)),
            "node_y": torch.randint(3, (nodes,)),
        }
        for nodes, edges in sizes
    ]


def join(records):
    counts = torch.tensor([len(graph["x"]) for graph in records])
    ptr = F.pad(counts.cumsum(0), (1, 0))
    batch = {key: torch.cat([graph[key] for graph in records]) for key in ("x", "edge_attr", "y", "node_y")}
    edges = [graph["edge_index"] + start for graph, start in zip(records, ptr, strict=False)]
    batch |= {"edge_index": torch.cat(edges, 1), "batch": torch.repeat_interleave(counts)}
    return batch | {"counts": counts, "ptr": ptr}


class Net(nn.Module):
    """`body(self, h, graph)` comes between two linear layers."""

    def __init__(self, body, width=4, **layers):
        super().__init__()
        self.body = body
        self.first = nn.Linear(4, 4)
        self.head = nn.Linear(width, 3)
        for name, layer in layers.items():
            self.add_module(name, layer)
        self.double()

    def forward(self, graph):
        graph = SimpleNamespace(**graph) if isinstance(graph, dict) else graph
        return self.head(self.body(self, self.first(graph.x).tanh(), graph))


def graph_loss(model, batch):
    return F.cross_entropy(model(batch), batch["y"])


def node_loss(model, batch):
    return F.cross_entropy(model(batch), batch["node_y"])


# --- In plain torch ---


def passed(h, graph):
    source, target = graph.edge_index
    return h + torch.zeros_like(h).index_add_(0, target, h[source] * graph.edge_attr[:, :1])


def summed(h, index, size):
    return h.new_zeros(size, h.shape[1]).index_add(0, index, h)


def numbers(graph):
    return torch.arange(len(graph.counts), device=graph.x.device)


POOLING = {
    "by the largest index": lambda h, g: summed(h, g.batch, int(g.batch.max()) + 1) / g.counts[:, None],
    "by the last index": lambda h, g: summed(h, g.batch, g.batch[-1].item() + 1) / g.batch.bincount()[:, None],
    "by offsets": lambda h, g: summed(h, g.batch, len(g.ptr) - 1) / g.ptr.diff()[:, None] + h[g.ptr[:-1]],
    "by counts": lambda h, g: summed(h, numbers(g).repeat_interleave(g.counts), len(g.counts)),
    "by counts from offsets": lambda h, g: summed(h, numbers(g).repeat_interleave(g.ptr.diff()), len(g.counts)),
    "by segments": lambda h, g: torch.segment_reduce(h, "max", lengths=g.counts),
    "by splitting": lambda h, g: torch.stack([bag.mean(0) for bag in h.split(g.counts.tolist())]),
}


@pytest.mark.parametrize("name", POOLING)
def test_message_passing_and_pooling_are_exact(name):
    model = Net(lambda _, h, graph: POOLING[name](passed(h, graph), graph))
    assert_exact_when_collated(model, graphs(), join, graph_loss)


def refused(model, records, collate, loss, match):
    model, optimizer, loader = private(model, records, collate)
    with pytest.raises(dpgrad.DpgradError, match=match):
        step(model, optimizer, loss, next(iter(loader)))


@pytest.mark.parametrize("end", [0, 1])
def test_an_edge_between_two_records_is_refused(end):
    records = graphs()
    records[0]["edge_index"][end, 0] = 3  # The first node of the next graph.
    refused(Net(lambda _, h, graph: passed(h, graph)), records, join, node_loss, "index into another record's rows")


def test_an_edge_that_the_collate_function_adds_is_refused():
    def collate(records):
        batch = join(records)
        batch["edge_index"][0, 0] = len(batch["x"]) - 1
        return batch

    refused(Net(lambda _, h, graph: passed(h, graph)), graphs(), collate, node_loss, "collate function")


@pytest.mark.skipif(DEVICE == "sim", reason="The simulated device has no sparse tensors.")
@pytest.mark.filterwarnings("ignore:Sparse invariant")
def test_a_sparse_adjacency_matrix_is_refused():
    def collate(records):
        batch = join(records)
        size = (len(batch["x"]),) * 2
        return batch | {"adjacency": torch.sparse_coo_tensor(batch["edge_index"], batch["edge_attr"][:, 0], size)}

    model = Net(lambda _, h, graph: torch.sparse.mm(graph.adjacency, h))
    refused(model, graphs(), collate, node_loss, "adjacency matrix.*edge_index")


def test_the_largest_index_as_a_value_is_refused():
    refused(Net(lambda _, h, graph: h * graph.batch.max()), graphs(), join, node_loss, "largest index")


BY_PLACE = {
    "the number of the graph": lambda h, g: h + g.batch[:, None],
    "the numbers of the nodes": lambda h, g: h + summed(g.edge_index.T.repeat(1, 2).double(), g.edge_index[0], len(h)),
    "a table by graph": lambda h, g: h * (numbers(g) + 0.5)[g.batch, None],
    "a comparison with a number": lambda h, g: h * (g.batch == 0)[:, None],
    "a target by place": lambda h, g: numbers(g).double()[:, None].repeat(1, 4).index_add(0, g.batch, h)[g.batch],
    "a count over the largest index": lambda h, g: h * int(g.node_y.sum() // (g.batch.max() + 1)),
    "a mask for each graph": lambda h, g: torch.stack([h[g.batch == i].mean(0) for i in range(8)])[g.batch],
    "a number that the model reads": lambda h, g: h / g.x.std().item() ** 0.5,
}


@pytest.mark.parametrize("name", BY_PLACE)
def test_values_that_depend_on_the_other_graphs_are_reported(name):
    model, optimizer, loader = private(Net(lambda _, h, graph: BY_PLACE[name](h, graph)), graphs(), join)
    with pytest.warns(dpgrad.PrivacyWarning, match="verify_step"):
        step(model, optimizer, node_loss, next(iter(loader)))


# --- PyTorch Geometric ---


@pytest.fixture(scope="module")
def pyg():
    return pytest.importorskip("torch_geometric")


def convolve(net, h, graph):
    return net.conv(h, graph.edge_index)


def with_weights(net, h, graph):
    return net.conv(h, graph.edge_index, graph.edge_attr[:, 0])


def with_attributes(net, h, graph):
    return net.conv(h, graph.edge_index, graph.edge_attr)


def within_graphs(net, h, graph):
    return net.conv(h, graph.batch)


LAYERS = {
    "GCN": (convolve, lambda gnn: gnn.GCNConv(4, 4)),
    "weighted GCN": (with_weights, lambda gnn: gnn.GCNConv(4, 4)),
    "SAGE": (convolve, lambda gnn: gnn.SAGEConv(4, 4)),
    "GAT": (convolve, lambda gnn: gnn.GATConv(4, 2, heads=2)),
}
MORE_LAYERS = {
    "SAGE by maximum": (convolve, lambda gnn: gnn.SAGEConv(4, 4, aggr="max")),
    "GAT with attributes": (with_attributes, lambda gnn: gnn.GATConv(4, 2, heads=2, edge_dim=2)),
    "GATv2": (convolve, lambda gnn: gnn.GATv2Conv(4, 4)),
    "GIN": (convolve, lambda gnn: gnn.GINConv(nn.Linear(4, 4), train_eps=True)),
    "GINE": (with_attributes, lambda gnn: gnn.GINEConv(nn.Linear(4, 4), edge_dim=2)),
    "GraphConv": (with_weights, lambda gnn: gnn.GraphConv(4, 4)),
    "TransformerConv": (with_attributes, lambda gnn: gnn.TransformerConv(4, 2, heads=2, edge_dim=2)),
    "EdgeConv": (convolve, lambda gnn: gnn.EdgeConv(nn.Linear(8, 4))),
    "TAGConv": (convolve, lambda gnn: gnn.TAGConv(4, 4, K=2)),
    "GraphNorm": (within_graphs, lambda gnn: gnn.GraphNorm(4)),
    "LayerNorm": (within_graphs, lambda gnn: gnn.LayerNorm(4)),
}


def as_data(pyg, sizes=SIZES, **extras):
    return [pyg.data.Data(**graph, **extras) for graph in graphs(sizes)]


def collater(pyg):
    return pyg.loader.DataLoader([None]).collate_fn


@pytest.mark.parametrize("name", [*LAYERS, *(pytest.param(name, marks=pytest.mark.exhaustive) for name in MORE_LAYERS)])
@pytest.mark.parametrize("sizes", [SIZES, pytest.param(RINGS, marks=pytest.mark.exhaustive)], ids=["unequal", "equal"])
def test_pygs_layers_are_exact_on_a_loss_for_each_node(pyg, name, sizes):
    body, layer = (LAYERS | MORE_LAYERS)[name]
    assert_exact_when_collated(Net(body, conv=layer(pyg.nn)), as_data(pyg, sizes), collater(pyg), node_loss)


def test_learned_edge_weights_are_exact_without_self_loops(pyg):
    def body(net, h, graph):
        return net.conv(h, graph.edge_index, net.weigh(graph.edge_attr).sigmoid().squeeze(1))

    records = as_data(pyg)
    for graph in records:
        graph.edge_index[1] = (graph.edge_index[0] + 1) % graph.num_nodes
    model = Net(body, conv=pyg.nn.GCNConv(4, 4), weigh=nn.Linear(2, 1))
    assert_exact_when_collated(model, records, collater(pyg), node_loss)


def test_pygs_pooling_is_exact(pyg):
    def body(net, h, graph):
        h = net.conv(h, graph.edge_index)
        pooled = [
            pyg.nn.global_mean_pool(h, graph.batch),
            pyg.nn.global_max_pool(h, graph.batch, graph.num_graphs),
            pyg.nn.global_add_pool(h, graph.batch),
            net.attention(h, graph.batch),
        ]
        return torch.cat(pooled, 1)

    attention = pyg.nn.AttentionalAggregation(nn.Linear(4, 1, bias=False))
    model = Net(body, width=16, conv=pyg.nn.GCNConv(4, 4), attention=attention)
    records = as_data(pyg, name="a molecule")
    for graph in records:
        graph.num_nodes = len(graph.x)
    assert_exact_when_collated(model, records, collater(pyg), graph_loss)


def test_an_empty_draw_has_no_graphs(pyg):
    _, _, loader = private(Net(convolve), as_data(pyg), collater(pyg), batch_size=1)
    batch = next(batch for batch in loader if not len(batch.y))
    assert (batch.num_graphs, batch.num_nodes, batch.num_edges) == (0, 0, 0)


def test_graphs_with_two_kinds_of_nodes_are_exact(pyg):
    def record(authors, links):
        graph, papers = pyg.data.HeteroData(), 1 + links % 3
        graph["author"].x = reals(authors, 4)
        graph["paper"].x = reals(papers, 4)
        ends = torch.randint(authors, (links,)), torch.randint(papers, (links,))
        graph["author", "wrote", "paper"].edge_index = torch.stack(ends)
        graph["paper"].y = torch.randint(3, (papers,))
        return graph

    def loss(model, batch):
        scores = model((batch["author"].x, batch["paper"].x), batch["author", "wrote", "paper"].edge_index)
        return F.cross_entropy(scores, batch["paper"].y)

    model = pyg.nn.SAGEConv((4, 4), 3).double()
    assert_exact_when_collated(model, [record(*sizes) for sizes in SIZES], collater(pyg), loss)


def test_edges_may_be_dropped_at_random(pyg):
    def body(net, h, graph):
        return net.conv(h, pyg.utils.dropout_edge(graph.edge_index, 0.3)[0])

    whole_sum(Net(body, conv=pyg.nn.SAGEConv(4, 4)), as_data(pyg), collater(pyg), node_loss, 1.0)
