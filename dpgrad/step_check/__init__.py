"""`verify_step`, which measures how far one record moves the clipped sum of a user's own training step.

The verdict comes from the gradients alone, so it does not depend on what the tracer can follow.

- `check.py` is the entry point.
- `records.py` reads the dataset, with `fields.py` for the numbers inside one record.
- `trials.py` chooses pairs of neighbouring batches. Each pair is a *trial*.
- `runs.py` runs the loop body on one batch, and `sandbox.py` undoes whatever that changes.
- `gradients.py` compares the per-record gradients of two batches.
- `search.py` goes through the trials, and tells a fault from chance and rounding. `messages.py` describes the fault.
"""
