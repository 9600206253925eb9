"""Whole models: the wrappers that users put around them, and the check against one-record autograd."""
