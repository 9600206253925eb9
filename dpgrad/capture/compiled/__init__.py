"""Capture under `torch.compile`: each graph is proved once by the eager capture, and then runs compiled."""
