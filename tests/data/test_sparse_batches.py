"""Records that the collate function puts into a sparse tensor."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import dpgrad
from tests.data.joined import assert_exact_when_collated, private, step
from tests.oracle import DEVICE

pytestmark = [
    pytest.mark.skipif(DEVICE == "sim", reason="The simulated device has no sparse tensors."),
    pytest.mark.filterwarnings("ignore:Sparse (CSR|invariant)"),
]


class Product(nn.Linear):
    def __init__(self, product):
        super().__init__(6, 3, dtype=torch.float64)
        self.product = product

    def forward(self, x):
        return self.product(x, self.weight, self.bias)


def documents(counts=(1,) * 8):
    return [(torch.randn(n, 6, dtype=torch.float64).relu().to_sparse(), torch.randint(3, (n,))) for n in counts]


def end_to_end(records):
    return tuple(torch.cat(field) for field in zip(*records, strict=True))


def compressed(records):
    x, y = end_to_end(records)
    return x.to_sparse_csr(), y


def cross_entropy(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


PRODUCTS = {
    "linear": F.linear,
    "matmul": lambda x, weight, bias: (2 * x) @ weight.T + bias,
    "sparse.mm": lambda x, weight, bias: torch.sparse.mm(x.coalesce(), weight.T) + bias,
    "made dense": lambda x, weight, bias: F.linear(x.float().double().to_dense(), weight, bias),
}


@pytest.mark.parametrize("name", PRODUCTS)
def test_a_product_with_sparse_records_is_exact(name):
    assert_exact_when_collated(Product(PRODUCTS[name]), documents(), end_to_end, cross_entropy)


def test_compressed_rows_in_unequal_numbers_are_exact():
    assert_exact_when_collated(Product(F.linear), documents((2, 1, 3, 1, 2, 4, 1, 2)), compressed, cross_entropy)


def centred(records):
    x, y = end_to_end(records)
    return (x.to_dense() - x.to_dense().mean(0)).to_sparse(), y


MIXING = {
    "in the collate function": (centred, F.linear),
    "by a product": (end_to_end, lambda x, weight, bias: torch.sparse.mm(x, x.t().to_dense() @ F.linear(x, weight))),
    "by the values": (end_to_end, lambda x, weight, bias: F.linear(x, weight) / x.coalesce().values().max()),
}


@pytest.mark.parametrize("name", MIXING)
def test_sparse_records_that_are_mixed_are_refused(name):
    collate, product = MIXING[name]
    model, optimizer, loader = private(Product(product), documents(), collate)
    with pytest.raises(dpgrad.DpgradError):
        step(model, optimizer, cross_entropy, next(iter(loader)))


def test_a_write_to_the_values_is_reported():
    def scaled_in_place(x, weight, bias):
        x = x.coalesce()
        x.values().div_(x.values().max())
        return F.linear(x, weight, bias)

    model, optimizer, loader = private(Product(scaled_in_place), documents(), end_to_end)
    with pytest.warns(dpgrad.PrivacyWarning, match="takes a sparse tensor apart"):
        step(model, optimizer, cross_entropy, next(iter(loader)))
