"""What every other package builds on: checks of arguments and archives, containers, and torch's private names.

This file imports nothing, so that `archives` can be used without torch.
"""
