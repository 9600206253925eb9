from dataclasses import replace

import pytest
import torch
from hypothesis import given

from dpgrad.grad_samplers.conv import KERNEL_ROUTES, ROUTES
from dpgrad.grad_samplers.conv.cost import CPU_PRICES, cheapest_route, cpu_work, gpu_time
from dpgrad.grad_samplers.conv.shape import ConvShape
from dpgrad.grad_samplers.geometry import Geometry
from tests.grad_samplers.conv_cases import Case, geometries


def layer(channels, size, groups=1):
    return ConvShape(Geometry.of(size, 3, padding=1), groups, channels // groups, channels // groups, 1)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_the_smaller_form_is_held_where_the_two_differ_greatly(device, dtype):
    assert cheapest_route(ROUTES, layer(512, (4, 4)), 32, dtype, device) == "ghost"
    assert cheapest_route(ROUTES, layer(16, (64, 64, 64)), 4, dtype, device) != "ghost"


def test_float64_avoids_the_groups_route_on_the_cpu():
    depthwise = layer(144, (28, 28), groups=144)
    assert cheapest_route(ROUTES, depthwise, 32, torch.float32, "cpu") == "groups"
    assert cheapest_route(ROUTES, depthwise, 32, torch.float64, "cpu") != "groups"


@pytest.mark.parametrize(
    ("shape", "route"),
    [
        (layer(144, (28, 28), groups=144), "triton_depthwise"),
        (layer(32, (32, 32, 32)), "triton"),
        (layer(256, (8, 8)), "triton_fused"),
    ],
)
def test_each_kernel_gets_the_layers_it_is_for(shape, route):
    assert cheapest_route(ROUTES + KERNEL_ROUTES, shape, 32, torch.float32, "cuda") == route


@given(geometries())
def test_all_work_has_a_price(geometry):
    shape = ConvShape(geometry, 2, 8, 8, 2)
    assert all(set(cpu_work(route, shape, 5, torch.float32)) <= set(CPU_PRICES) for route in ROUTES)
    assert all(gpu_time(route, shape, 5) > 0 for route in ROUTES + KERNEL_ROUTES)


def test_poisson_draws_share_a_few_choices_of_route():
    case = Case((3,), (1,), c_in=5, c_out=7)
    before = cheapest_route.cache_info().misses
    for records in range(200, 320):
        drawn = replace(case, records=records)
        drawn.grads(*drawn.tensors(), None)
    assert cheapest_route.cache_info().misses - before <= 4  # That allows for a second choice without the kernels.


def test_a_computed_weight_keeps_factors_that_are_much_smaller_than_the_gradients():
    def route(shape, computed):
        return cheapest_route(ROUTES, shape, 32, torch.float32, "cpu", computed)

    assert route(layer(128, (16, 16)), computed=False) != "ghost"
    assert route(layer(128, (16, 16)), computed=True) == "ghost"
    assert route(layer(64, (32, 32)), computed=True) != "ghost"
