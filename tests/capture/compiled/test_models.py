"""The model table trains exactly in compiled mode, and the usual architectures compile whole."""

import pytest

from tests.capture import test_huggingface as huggingface
from tests.capture.case_routes import LEAVES_TORCH
from tests.capture.cases import CASES, T
from tests.capture.compiled.compiling import RUNS_ALL, sample
from tests.oracle import assert_exact, assert_exact_on_draws
from tests.toy_models import randomized

pytestmark = pytest.mark.filterwarnings("error::dpgrad.PrivacyWarning")

#: The cases that run eagerly, at least in part. docs/compile.md says why.
EAGER = {
    *("sum bags", "mean bags", "max bags", "flat bags", "ragged bags", "indexed table", "index_select"),
    *("einsum", "matmuls", "weight on the left", "bilinear", "no rule", "tensordot", "inner", "in-place product"),
    *("rnn", "relu rnn", "gru", "lstm", "projected lstm", "frozen lstm", "lstm from a state", "learned state"),
    *("RNNCell", "GRUCell", "LSTMCell", "packed lstm", "packed gru", "eval instance norm"),
    *("routed experts", "expert without tokens", "features scattered into text", "assigned token"),
    *("trimmed to the longest", "lengths as a list", "transformer", "fake quantisation", "straight-through weight"),
    *(
        "frames first",
        "siamese by cat",
        "repeated prompt",
        "heads repeated for each record",
        "distribution",
        "spectrum",
    ),
}
WHOLE = ["gpt2", "llama lora", "vit", "resnet", "bert classifier"]


@pytest.mark.parametrize("name", CASES)
def test_poisson_draws_match_one_record_autograd(name, compiler):
    build, make_batch = CASES[name]
    assert_exact_on_draws(randomized(build()), make_batch(8), unchecked=name in LEAVES_TORCH)
    if name in EAGER:
        assert compiler.warnings
    else:
        compiler.assert_whole(most_graphs=2)
        assert compiler.calls == 2


@pytest.mark.parametrize("name", sample([name for name in CASES if name not in EAGER], 8))
def test_fixed_sizes_are_exact_with_as_many_records_as_tokens(name, compiler):
    build, make_batch = CASES[name]
    assert_exact(randomized(build()), make_batch(T), unchecked=name in LEAVES_TORCH, compile={"dynamic": False})
    assert compiler.graphs or compiler.warnings


@pytest.mark.parametrize("name", huggingface.CASES if RUNS_ALL else WHOLE)
def test_stock_models_are_exact(name, compiler):
    assert_exact_on_draws(*huggingface.in_float64(name, 6), tolerance=huggingface.FLOAT32)
    if name in WHOLE:
        # A classifier notes its `problem_type` in its first call, so Dynamo traces it a second time.
        compiler.assert_whole(most_graphs=2)
