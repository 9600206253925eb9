"""Bringing a saved state from the format version that wrote it up to the newest one.

To change a format, raise its version, add the step from the previous version to its table of steps, and keep a
fixture of the previous version in the tests.
"""

import copy
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

from dpgrad.accountants.checks import check_count
from dpgrad.errors import InvalidArgumentError

#: Turns a state of one version into a state of the next. It may change the dicts and lists that it is given, but not
#: the other objects in them, such as tensors. It need not set "version".
Migration: TypeAlias = Callable[[dict[str, Any]], dict[str, Any]]


def upgrade(
    what: str, state: Mapping[str, Any], *, newest: int, steps: Mapping[int, Migration], unnumbered: int | None = None
) -> dict[str, Any]:
    """Return `state` in format version `newest`. The caller's state is not changed.

    Args:
        what: The state's name in errors, such as "ledger".
        state: What was saved, with its format version under "version".
        newest: The version that this dpgrad writes.
        steps: For each older version v, the function that turns it into version v + 1.
        unnumbered: The version of a state that has no "version" key, which may be 0. By default that is refused.

    Raises:
        InvalidArgumentError: If the version is bad or newer than `newest`, or a step cannot read the state.
    """
    saved_version = _version_of(what, state, unnumbered)
    if saved_version > newest:
        raise InvalidArgumentError(
            f"The {what} has format version {saved_version}, and this dpgrad reads up to {newest}. Upgrade dpgrad."
        )
    upgraded = {**state, "version": saved_version}
    if saved_version < newest:
        upgraded = _copy_containers(upgraded)
    for version in range(saved_version, newest):
        step = steps[version]
        try:
            upgraded = step(upgraded)
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            raise InvalidArgumentError(
                f"The {what} is damaged: it is not what format version {saved_version} holds ({error!r:.200}). "
                "Restore it from a copy."
            ) from error
        upgraded["version"] = version + 1
    return upgraded


def _version_of(what: str, state: Mapping[str, Any], unnumbered: int | None) -> int:
    if "version" not in state and unnumbered is not None:
        return unnumbered
    return check_count(f"The version of the {what}", state.get("version"), least=1)


def _copy_containers(value: Any) -> Any:
    """Copy nested dicts, lists and tuples, and share what is in them. A deep copy would double a model's weights."""
    if isinstance(value, dict):
        copied = copy.copy(value)  # This keeps the class and the attributes of a module's state_dict.
        for key, item in value.items():
            copied[key] = _copy_containers(item)
        return copied
    if type(value) in (list, tuple):
        return type(value)(_copy_containers(item) for item in value)
    return value
