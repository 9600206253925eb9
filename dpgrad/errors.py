"""The errors and the warning that every part of dpgrad shares. This module imports nothing."""


class DpgradError(Exception):
    """Base class of every refusal. The message names the cause and the remedy."""


class InvalidArgumentError(DpgradError, ValueError):
    """An argument, a shape or a file is not one that dpgrad accepts."""


class PrivacyWarning(UserWarning):
    """Training goes on, but the guarantee or the update is not what the caller probably expects."""


class BudgetExceededError(DpgradError):
    """One more step would spend more than the privacy budget allows."""
