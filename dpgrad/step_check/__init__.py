"""`verify_step`, which measures a user's own training step. `check.py` is the way in."""
