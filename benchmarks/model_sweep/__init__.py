"""Which architectures of transformers and timm train exactly: `python -m benchmarks.model_sweep --help`."""
