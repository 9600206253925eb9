"""Checking that a collate function treats each record on its own. `check.py` is the way in."""
