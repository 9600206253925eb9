"""The audited core: sample, clip, charge, add noise. It knows nothing of models, loaders or torch's optimizers.

To check the guarantee, read in this order:

- `mechanism.py`: a sampler, a noise, and the event that they earn together.
- `sampling.py`: which records are in a step. `unit_sampling.py` wraps that for privacy units with several.
- `clipping.py`: why one record moves the sum by at most C. `packing.py` only makes that faster.
- `charging.py`: what a step costs, as a pure function. `account.py` writes that in a ledger.
- `step.py`: the order of things. A sum gets its noise, in `release.py`, only after it has been charged.
  `runs.py` lays the sums out for that, and `narrowing.py` rounds the result.
- `noise.py`, `gaussian_noise.py`, `randomness.py`: the noise, down to its random bits.

The core relies on its caller for two things: that each row of the gradients belongs to one record alone, and that the
`StepFacts` are true.
"""
