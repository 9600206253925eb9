"""What each of a graph's inputs is. Dynamo's guards know nothing of tags, so this is compared in every call."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from dpgrad.capture.compiled.fallback import NotCompiled
from dpgrad.capture.parameters import TrackedParameter, find_tracked
from dpgrad.tracing.origins import Origin, origin_of
from dpgrad.tracing.scope import current
from dpgrad.tracing.storage import has_lost_guess, is_tagged, tag_of
from dpgrad.tracing.tags import Batch, Rows

_CHANGED = "its arguments hold the records in another way than when it was compiled"


def record_axis(tensor: Tensor, batch: Batch) -> int | None:
    """Return the axis on which a tensor has one row for each record of `batch`, if it has such rows and no doubt."""
    rows = tag_of(tensor)
    if not isinstance(rows, Rows) or rows.batch is not batch or rows.axis is None:
        return None
    is_plain = rows.owners is None and not rows.guess and not rows.doubt
    return rows.axis if is_plain and tensor.shape[rows.axis] == batch.size else None


def _batch() -> Batch:
    assert current.scope is not None and current.scope.batch is not None
    return current.scope.batch


class InputKinds:
    """The kinds of the inputs that a graph was proved on."""

    def __init__(self, inputs: Sequence[Any]) -> None:
        #: By position, the axis of each input that holds the records.
        self.axes: dict[int, int] = {}
        #: The positions of the trainable parameters.
        self.parameters: list[int] = []
        #: By position, the origin of each other tensor.
        self._constants: dict[int, Origin | None] = {}
        for position, value in enumerate(inputs):
            if not isinstance(value, int):
                self._add(position, value)
        if not self.axes:
            raise NotCompiled("it computes nothing from the records")

    def _add(self, position: int, value: Any) -> None:
        if type(value) not in (Tensor, nn.Parameter):
            raise NotCompiled(f"it reads a {type(value).__name__} that is not one of its tensor arguments")
        if is_tagged(value):
            axis = record_axis(value, _batch())
            if axis is None:
                raise NotCompiled("it reads a tensor that does not have one row for each record")
            self.axes[position] = axis
        elif value.requires_grad:
            if find_tracked(value) is None:
                raise NotCompiled("it reads a trainable tensor that is not one of the model's parameters")
            self.parameters.append(position)
        elif origin_of(value) not in (None, Origin.RANDOM) or has_lost_guess(value):
            raise NotCompiled("it reads a tensor that is empty, has not been filled, or has had guessed rows")
        else:
            self._constants[position] = origin_of(value)

    def check(self, inputs: Sequence[Any]) -> list[TrackedParameter]:
        """Raise unless `inputs` are of these kinds. Return the `TrackedParameter` of each of the `parameters`."""
        batch = _batch()
        for position, axis in self.axes.items():
            if record_axis(inputs[position], batch) != axis:
                raise NotCompiled(_CHANGED)
        for position, origin in self._constants.items():
            constant = inputs[position]
            if is_tagged(constant) or origin_of(constant) is not origin:
                raise NotCompiled(_CHANGED)
        # A write of records to a parameter is refused, but `parameter.data = values` replaces its memory.
        if any(is_tagged(inputs[position]) for position in self.parameters):
            raise NotCompiled("one of its parameters holds values of the records")

        tracked_parameters: list[Any] = [find_tracked(inputs[position]) for position in self.parameters]
        if None in tracked_parameters or len({tracked.conventions for tracked in tracked_parameters}) > 1:
            raise NotCompiled("it reads a trainable tensor that is not one of the model's parameters")
        return tracked_parameters
