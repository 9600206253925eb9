"""What `self.log` does during private training."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from lightning.pytorch.trainer.connectors.logger_connector.result import _ResultCollection, _Sync
from torch import Tensor, nn

from dpgrad.distributed.ranks import Ranks
from dpgrad.errors import DpgradError
from dpgrad.trainers.draws import PhysicalBatch, untraced_copy

#: The metrics that do not depend on the records, so that anything may read them.
_PUBLIC_METRICS = ("epoch", "step", "global_step", "epsilon")
#: The options that stop Lightning from synchronising a value across ranks.
_NO_SYNC = {"sync_dist_fn": _Sync.no_op, "sync_dist_group": None}


class PieceValue(NamedTuple):
    """A loss or a metric of one piece."""

    value: Tensor
    #: How many records it covers.
    size: int


class _HeldLog(NamedTuple):
    """What the pieces of a draw have logged under one name, which is held back until the draw ends."""

    #: Empty for a `Metric` object, which keeps its own values.
    values: list[PieceValue]
    #: The options that it was first logged with.
    options: dict[str, Any]


#: The held logs, by the name of the hook and the name of the metric.
_HeldLogs = dict[tuple[str, str], _HeldLog]


def joined(pieces: list[PieceValue], reduction: str) -> Tensor:
    """Return the "sum", "min" or "max" of the pieces' values. For any other `reduction`, return the records' mean."""
    if len(pieces) == 1:
        return pieces[0].value
    if reduction in ("sum", "min", "max"):
        reduce = getattr(torch, reduction)
        return reduce(torch.stack([piece.value for piece in pieces]))
    total = torch.stack([piece.value * piece.size for piece in pieces]).sum()
    records = sum(piece.size for piece in pieces)
    return total / max(records, 1)


def _reduction_name(reduce_fx: Any) -> str:
    """Return the name of Lightning's `reduce_fx`, which is a string or a function such as `torch.mean`."""
    name = getattr(reduce_fx, "__name__", reduce_fx)
    return str(name).lower()


def _piece_value(piece: PhysicalBatch, value: Tensor, options: dict[str, Any]) -> PieceValue:
    """Return a `value` that `piece` has logged with `options`. Padding counts neither in a sum nor as records."""
    given_size = options["batch_size"]
    covers_all_rows = not given_size or given_size == piece.size + piece.padding
    if not covers_all_rows:  # The module has a count of its own, and may have left the padding out itself.
        return PieceValue(value, given_size)
    if _reduction_name(options["reduce_fx"]) == "sum":
        value = piece.without_padding(value)
    return PieceValue(value, piece.size)


class DrawResults(_ResultCollection):
    """Logs one value for each draw, however many pieces it had, and keeps training metrics from steering training.

    Args:
        module: The model, which holds the `Metric` objects.
        watched: The metrics that must not come from training, as `watched_metrics` returns them.
        ranks: The processes that train together.
    """

    def __init__(self, module: nn.Module, watched: dict[str, str], ranks: Ranks) -> None:
        super().__init__(training=True)
        self._module = module
        self._watched = watched
        self._ranks = ranks
        #: The piece that is running, if one is.
        self.piece: PhysicalBatch | None = None
        self._held: _HeldLogs = {}

    def log(self, fx: str, name: str, value: Any, **options: Any) -> None:  # type: ignore[override]
        """Take a value that the hook `fx` has logged. Hold a number from a piece back until `end_draw`."""
        self._refuse_if_watched(fx, name)
        if self.piece is None:
            if name == "epsilon":  # It is the same on all ranks already.
                options = options | _NO_SYNC
            super().log(fx, name, value, **options)
        elif isinstance(value, Tensor):
            held = self._held.setdefault((fx, name), _HeldLog([], options))
            held.values.append(_piece_value(self.piece, untraced_copy(value), options))
        else:  # It is a `Metric` object, which has its own way to synchronise.
            if not self._is_live(fx, name):
                self._held[fx, name] = _HeldLog([], options)  # So that `end_draw` tells the other ranks of it.
            super().log(fx, name, value, **(options | _NO_SYNC))

    def end_draw(self) -> None:
        """Log one value for each name that the draw's pieces have logged."""
        draw_was_empty = self.piece is None
        if draw_was_empty:
            self._forget_step_values()
        held = self._held
        self._held = {}
        self.piece = None
        to_log = held | self._from_all_ranks(held)
        for (fx, name), (values, options) in to_log.items():
            if values:
                value = joined(values, _reduction_name(options["reduce_fx"]))
                records = sum(piece.size for piece in values)
                super().log(fx, name, value, **(options | {"batch_size": records}))
            elif not self._is_live(fx, name):
                # Another rank has logged a Metric, and will wait for this one's state at the end of the epoch.
                metric = self._module.get_submodule(options["metric_attribute"])
                super().log(fx, name, metric, **options)

    def valid_items(self) -> Iterator[tuple[str, Any]]:  # type: ignore[override]
        """Return the logged metrics with their keys, in the same order on all ranks."""
        items = super().valid_items()
        if self._ranks.size == 1:
            return items
        # Lightning synchronises them in this order, and a rank whose first draw was empty has added them in another.
        return iter(sorted(items, key=lambda item: item[0]))

    def _refuse_if_watched(self, fx: str, name: str) -> None:
        """Raise if a callback or a scheduler reads this training metric, under any name that Lightning gives it."""
        if name in _PUBLIC_METRICS:
            return
        for form in (name, f"{name}_step", f"{name}_epoch"):
            if form in self._watched:
                raise DpgradError(
                    f"{self._watched[form]} reads {form!r}, which {fx} logs from the training records without noise. "
                    "Have it read a metric that a validation hook logs from other records."
                )

    def _forget_step_values(self) -> None:
        """Drop the values of the last `training_step`, which Lightning would log again for a draw without one."""
        for metric in self.values():
            if metric.meta.fx == "training_step":
                metric._forward_cache = None

    def _is_live(self, fx: str, name: str) -> bool:
        """Return whether this rank has logged the metric since Lightning last reset it."""
        key = f"{fx}.{name}"
        return key in self and not self[key].has_reset

    def _from_all_ranks(self, held: _HeldLogs) -> _HeldLogs:
        """Return the logs that all ranks must make, with the values of all ranks' pieces.

        This replaces Lightning's own exchange, which would wait for ever for a rank that has drawn no records.
        """
        if self._ranks.size == 1:
            return {}
        to_send: _HeldLogs = {}
        for key, (values, options) in held.items():
            is_metric_object = not values
            if options["sync_dist"] or is_metric_object:
                on_cpu = [PieceValue(piece.value.cpu(), piece.size) for piece in values]
                to_send[key] = _HeldLog(on_cpu, options | _NO_SYNC)
        (most_to_send,) = self._ranks.maximum([len(to_send)])
        if most_to_send == 0:
            return {}
        merged: _HeldLogs = {}
        for from_one_rank in self._ranks.gather(to_send):
            for key, (values, options) in from_one_rank.items():
                entry = merged.setdefault(key, _HeldLog([], options))
                entry.values.extend(values)
        return merged
