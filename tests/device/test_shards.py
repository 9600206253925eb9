"""Run the tests that need a device on the simulated one, which takes a process of its own."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent
#: Tests in other folders that take their steps on `tests.oracle.DEVICE`.
TABLES = [
    "capture/test_models.py::test_private_step_matches_one_record_autograd",
    "capture/test_models.py::test_poisson_draws_match_one_record_autograd_and_are_charged_at_their_rate",
    "capture/test_huggingface.py::test_own_loss_is_averaged_within_each_record",
    "capture/test_huggingface.py::test_poisson_draws_are_exact_and_charged_at_their_rate",
    "capture/test_complex_products.py",
    "capture/test_computed_tables.py::test_each_table_is_exact",
    "capture/test_computed_weights.py",
    "capture/test_guessed_rows.py",
    "capture/test_model_arguments.py",
    "capture/test_one_by_one.py",
    "capture/test_parts.py::test_sums_of_chunks_are_exact",
    "capture/test_recomputation.py",
    "capture/test_record_lists.py::test_detector_is_exact",
    "capture/test_recurrent.py",
    "grad_samplers/test_conv.py",
    "grad_samplers/test_experts.py",
    "grad_samplers/test_layers.py",
    "grad_samplers/test_unfolding.py",
    "mechanisms/test_clipping.py",
    "mechanisms/test_unit_means.py",
]


def assert_pass(tests, shard, pytestconfig):
    options = ["--simulated-device", f"--shard={shard}", "-q", "--tb=short", "--disable-warnings"]
    options += ["-p", "no:cacheprovider"]  # This run's `--last-failed` must not learn of tests that it cannot run.
    if pytestconfig.getoption("--exhaustive"):
        options.append("--exhaustive")
    run = subprocess.run(
        [sys.executable, "-m", "pytest", *options, *tests],
        cwd=HERE.parents[1],
        env=os.environ | {"CUDA_VISIBLE_DEVICES": ""},  # torch has room for one kind of accelerator.
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    if run.returncode:
        pytest.fail(f"{run.stdout}\nTo run one of these again: pytest --simulated-device TEST", pytrace=False)


@pytest.mark.parametrize("shard", ["0/2", "1/2"])
def test_this_folder_passes_on_the_simulated_device(shard, pytestconfig):
    assert_pass([path for path in sorted(HERE.glob("test_*.py")) if path != Path(__file__)], shard, pytestconfig)


# Every second test takes in each model, at some of its batch sizes.
@pytest.mark.parametrize("shard", ["0/2", pytest.param("1/2", marks=pytest.mark.exhaustive)])
def test_model_tables_pass_on_the_simulated_device(shard, pytestconfig):
    assert_pass([HERE.parent / table for table in TABLES], shard, pytestconfig)
