from types import SimpleNamespace

import numpy as np
import pytest
import torch
from scipy import stats

from dpgrad.mechanisms import gaussian_noise


def scripted(words, uniform):
    """A stand-in for NumPy's generator that returns the given 32-bit words and fills with `uniform`."""
    raw = np.array(words, dtype=np.uint32).view(np.uint64)
    return SimpleNamespace(
        bit_generator=SimpleNamespace(random_raw=lambda _: raw), random=lambda count: np.full(count, uniform)
    )


def test_float32_tails_reach_past_ten_sigma():
    assert (
        10.8 < gaussian_noise._box_muller(scripted([0, 0], 1 - 2.0**-53), 1.0, *np.empty((2, 1), np.float32))[0] < 10.9
    )


def test_the_largest_word_gives_a_finite_value():
    assert np.isfinite(
        gaussian_noise._box_muller(scripted([2**32 - 1] * 2, 0.0), 1.0, *np.empty((2, 1), np.float32))
    ).all()


def test_float32_tails_have_gaussian_mass():
    tensor = torch.zeros(8_000_000)
    gaussian_noise.add_fast_noise([tensor], 1.0, np.random.default_rng(0).bytes)
    for threshold in (3, 4, 4.5):
        for side in (tensor, -tensor):
            beyond = int((side > threshold).sum())
            assert stats.binomtest(beyond, len(tensor), stats.norm.sf(threshold)).pvalue > 1e-4


def test_uniforms_exclude_zero_and_include_one():
    assert gaussian_noise.uniforms(bytes, 1).item() == 2.0**-53
    assert gaussian_noise.uniforms(lambda count: b"\xff" * count, 1).item() == 1.0


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_hardened_noise_is_a_sum_of_four_normals_rounded_after_the_addition(dtype):
    radius, turn = gaussian_noise.uniforms(np.random.default_rng(0).bytes, 4 * 1000).reshape(2, 2, -1)
    angle = 2 * np.pi * turn + np.pi / 4
    normals = np.sqrt(-2 * np.log(radius)) * np.stack([np.cos(angle), np.sin(angle)])
    expected = torch.from_numpy(1 + 3 * normals.sum((0, 1)) / 2).to(dtype)
    tensor = torch.ones(1000, dtype=dtype)
    gaussian_noise.add_hardened_noise([tensor], 3.0, np.random.default_rng(0).bytes)
    torch.testing.assert_close(tensor, expected, rtol=0, atol=1e-13)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("add", [gaussian_noise.add_fast_noise, gaussian_noise.add_hardened_noise])
def test_cuda_noise_is_gaussian_and_follows_from_the_bytes(add):
    first, second = torch.zeros(2, 100_000, device="cuda")
    for tensor in (first, second):
        add([tensor], 2.0, np.random.default_rng(0).bytes)
    assert torch.equal(first, second)
    assert stats.kstest(first.cpu().numpy() / 2, "norm").pvalue > 1e-4
