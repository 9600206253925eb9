import copy
import io
import math
import os
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from dpgrad import DpgradError
from dpgrad.mechanisms.randomness import create_randomness

# Unseeded sources cannot be replayed, so a correct one must fail a check less often than this.
FALSE_ALARM = 1e-9
UNSEEDED = ["os-seeded", "secure"]
NAMES = [*UNSEEDED, "user-generator"]


def source(name="user-generator", seed=0):
    generator = torch.Generator().manual_seed(seed) if name == "user-generator" else None
    return create_randomness(name == "secure", generator)


def noise(randomness, count=16, dtype=torch.float32, std=1.0):
    tensor = torch.zeros(count, dtype=dtype)
    randomness.add_noise([tensor], std)
    return tensor


def assert_standard_normal(values):
    values = values.double().numpy()
    assert stats.kstest(values, "norm").pvalue > FALSE_ALARM
    low, high = stats.chi2.interval(1 - FALSE_ALARM, values.size)
    assert low < np.square(values).sum() < high


@pytest.mark.parametrize("name", NAMES)
def test_source_reports_its_name_and_spawns_its_own_kind(name):
    assert source(name).name == source(name).spawn().name == name


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("name", NAMES)
def test_noise_is_gaussian_with_the_stated_scale_and_is_added(name, dtype):
    tensor = torch.full((500_001,), 7.0, dtype=dtype)
    source(name).add_noise([tensor], 2.5)
    assert_standard_normal((tensor - 7) / 2.5)


@pytest.mark.parametrize("name", NAMES)
def test_noise_is_independent_across_elements_tensors_and_calls(name):
    randomness = source(name)
    tensors = [torch.zeros(2**17) for _ in range(3)]
    randomness.add_noise(tensors, 1.0)
    values = torch.cat([*tensors, noise(randomness, 2**17), noise(randomness.spawn(), 2**17)]).double()
    for series in (values, (values.square() - 1) / math.sqrt(2)):
        correlation = torch.fft.irfft(torch.fft.rfft(series).abs().square())[1:] / math.sqrt(len(series))
        # The lag of half the length counts each pair twice, so its deviation is √2.
        assert correlation.abs().max() < 9


@pytest.mark.parametrize("std", [1e-30, 1e30])
def test_extreme_scales_neither_vanish_nor_overflow(std):
    assert_standard_normal(noise(source(), 10_000, std=std).double() / std)


@pytest.mark.parametrize("name", NAMES)
def test_every_element_of_every_layout_gets_noise_and_nothing_else_does(name):
    base = torch.zeros(6, 8)
    tensors = [
        torch.zeros(()),
        torch.zeros(0, 3),
        torch.zeros(3, 5, dtype=torch.float64).t(),
        torch.zeros(2, 3, 4, 5).to(memory_format=torch.channels_last),
        torch.zeros(3, requires_grad=True),
        base[:, ::2],
    ]
    source(name).add_noise(tensors, 1.0)
    # In float32, a value may be exactly zero once in 2^25 draws.
    assert sum(int((tensor == 0).sum()) for tensor in tensors) <= 2
    assert tensors[0] != 0
    assert not base[:, 1::2].any()


def test_seeded_noise_does_not_depend_on_strides():
    plain, transposed = torch.zeros(5, 7), torch.zeros(7, 5).t()
    source().add_noise([plain], 1.0)
    source().add_noise([transposed], 1.0)
    assert torch.equal(plain, transposed)


def test_seeded_noise_does_not_depend_on_the_thread_count():
    expected = noise(source(), 1_000_003)
    torch.set_num_threads(3)
    try:
        assert torch.equal(noise(source(), 1_000_003), expected)
    finally:
        torch.set_num_threads(1)


@pytest.mark.parametrize("name", NAMES)
def test_global_generators_are_left_alone(name):
    torch_state, numpy_state = torch.get_rng_state(), pickle.dumps(np.random.get_state())
    randomness = source(name)
    noise(randomness)
    randomness.spawn().poisson_indices(100, 0.5)
    assert torch.equal(torch.get_rng_state(), torch_state)
    assert pickle.dumps(np.random.get_state()) == numpy_state


@pytest.mark.parametrize("name", UNSEEDED)
def test_global_seed_does_not_fix_the_noise(name):
    first = noise(source(name))
    torch.manual_seed(0)
    assert not torch.equal(noise(source(name)), first)


def test_a_generator_alone_fixes_the_run():
    def run(seed):
        randomness = source(seed=seed)
        return randomness.spawn().poisson_indices(1000, 0.1).tolist(), noise(randomness).tolist()

    first = run(1)
    torch.manual_seed(5)
    assert run(1) == first
    assert all(ours != theirs for ours, theirs in zip(run(2), first, strict=True))


def test_two_sources_from_one_generator_do_not_share_noise():
    generator = torch.Generator().manual_seed(0)
    assert not torch.equal(noise(create_randomness(False, generator)), noise(create_randomness(False, generator)))


def test_drawing_from_a_spawned_source_does_not_change_the_noise():
    busy, idle = source(), source()
    idle.spawn()
    busy.spawn().poisson_indices(1000, 0.5)
    assert torch.equal(noise(busy), noise(idle))


def test_seeded_state_survives_a_weights_only_checkpoint():
    original, resumed = source(seed=1), source(seed=2)
    noise(original)
    file = io.BytesIO()
    torch.save(original.state_dict(), file)
    resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    assert torch.equal(noise(resumed), noise(original))


@pytest.mark.parametrize("name", UNSEEDED)
def test_unseeded_sources_hold_nothing_to_reveal_or_repeat(name):
    original, resumed = source(name), source(name)
    noise(original)
    assert original.state_dict() == {"name": name}
    assert pickle.dumps(original) == pickle.dumps(resumed)
    resumed.load_state_dict(original.state_dict())
    twins = [original, resumed, copy.deepcopy(original), pickle.loads(pickle.dumps(original))]
    assert len({tuple(noise(twin).tolist()) for twin in twins}) == len(twins)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
@pytest.mark.parametrize("name", UNSEEDED)
def test_forks_do_not_repeat_the_stream(name):
    randomness = source(name)
    noise(randomness)
    streams = set()
    for _ in range(2):
        reader, writer = os.pipe()
        if (child := os.fork()) == 0:
            try:
                os.write(writer, noise(randomness).numpy().tobytes())
            finally:
                os._exit(0)
        os.close(writer)
        with open(reader, "rb") as pipe:
            streams.add(pipe.read())
        os.waitpid(child, 0)
    streams.add(noise(randomness).numpy().tobytes())
    assert [len(stream) for stream in streams] == [64] * 3


@pytest.mark.parametrize("name", NAMES)
def test_every_subset_has_its_poisson_probability(name):
    randomness, n, q, draws = source(name), 4, 0.3, 6000
    subsets = [sum(1 << index for index in randomness.poisson_indices(n, q).tolist()) for _ in range(draws)]
    expected = [draws * q ** subset.bit_count() * (1 - q) ** (n - subset.bit_count()) for subset in range(2**n)]
    assert stats.chisquare(np.bincount(subsets, minlength=2**n), expected).pvalue > FALSE_ALARM


def test_draws_from_a_dataset_too_large_to_enumerate_are_binomial_and_uniform():
    randomness, n = source(), 10**13
    draws = [randomness.poisson_indices(n, 200 / n) for _ in range(2000)]
    sizes = np.array([len(draw) for draw in draws])
    assert sizes.mean() == pytest.approx(200, abs=1.5)
    assert sizes.var() == pytest.approx(200, abs=25)
    assert stats.kstest(np.concatenate(draws) / n, "uniform").pvalue > 1e-3


@given(n=st.integers(0, 3000), q=st.floats(0, 1), seed=st.integers(0, 1000))
def test_indices_are_increasing_int64_within_range(n, q, seed):
    indices = source(seed=seed).poisson_indices(n, q)
    assert indices.dtype == np.int64
    assert (np.diff(indices, prepend=-1, append=n) > 0).all()


def test_certain_draws():
    assert source().poisson_indices(5, 1.0).tolist() == [0, 1, 2, 3, 4]
    assert source().poisson_indices(5, 0.0).tolist() == []


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: create_randomness(True, torch.Generator()), "secure_mode=True cannot"),
        (lambda: create_randomness(False, 7), "must be a torch.Generator"),
        (lambda: noise(source(), std=-1.0), "standard deviation"),
        (lambda: noise(source(), std=math.nan), "standard deviation"),
        (lambda: noise(source(), std=math.inf), "standard deviation"),
        (lambda: noise(source(), dtype=torch.bfloat16), "float32 or float64"),
        (lambda: source().add_noise([torch.eye(2).to_sparse()], 1.0), "to_dense"),
        (lambda: source().add_noise([torch.zeros(1).expand(3)], 1.0), "share memory"),
        (lambda: source().poisson_indices(10, 1.5), "probability 1.5"),
        (lambda: source().poisson_indices(10, math.nan), "probability nan"),
        (lambda: source().poisson_indices(-1, 0.5), "-1 records"),
        (lambda: source().load_state_dict({}), "not the state"),
        (lambda: source().load_state_dict(source("secure").state_dict()), "used 'secure'"),
        (lambda: source("secure").load_state_dict(source().state_dict()), "used 'user-generator'"),
        (lambda: source().load_state_dict(source().state_dict() | {"key": "zz"}), "damaged"),
        (lambda: source().load_state_dict(source().state_dict() | {"draws": -1}), "damaged"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises(DpgradError, match=message):
        call()
