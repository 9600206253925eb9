import pytest
import torch
from hypothesis import HealthCheck, settings

from dpgrad.training import ledger_keeper

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

# Test tensors are tiny, and the suite runs one process per core.
torch.set_num_threads(1)
if torch.cuda.is_available():  # The oracle runs on the CPU, without TF32.
    torch.backends.cudnn.conv.fp32_precision = torch.backends.cudnn.rnn.fp32_precision = "ieee"


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True, scope="module")
def no_loaders_of_other_files():
    """An untagged batch is matched by its size against all loaders that are alive, even those of finished tests."""
    ledger_keeper._engine_loaders.clear()
