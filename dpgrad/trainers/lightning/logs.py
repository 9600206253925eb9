"""What `self.log` does during private training."""

from collections.abc import Iterator
from typing import Any

import torch
from lightning.pytorch.trainer.connectors.logger_connector.result import _ResultCollection, _Sync
from torch import Tensor, nn

from dpgrad.distributed.ranks import Ranks
from dpgrad.errors import DpgradError
from dpgrad.trainers.draws import untraced_copy

_PUBLIC = ("epoch", "step", "global_step", "epsilon")
#: For a value that is already the same on all ranks.
_SYNCED = {"sync_dist_fn": _Sync.no_op, "sync_dist_group": None}

#: For each hook and name, the pieces' values and sizes, and the options that they were logged with. A Metric
#: object keeps its own values.
Held = dict[tuple[str, str], tuple[list[tuple[Tensor, int]], dict[str, Any]]]


def joined(values: list[tuple[Tensor, int]], reduction: str) -> Tensor:
    """Return the "mean", "sum", "min" or "max" over a draw, from the value and the size of each piece."""
    if len(values) == 1:
        return values[0][0]
    if reduction in ("sum", "min", "max"):
        return getattr(torch, reduction)(torch.stack([value for value, _ in values]))
    return torch.stack([value * size for value, size in values]).sum() / max(sum(size for _, size in values), 1)


class DrawResults(_ResultCollection):
    """Logs one value for each draw, however many pieces it had, and keeps training metrics from steering training."""

    def __init__(self, module: nn.Module, watched: dict[str, str], ranks: Ranks) -> None:
        super().__init__(training=True)
        self._module, self._watched, self._ranks = module, watched, ranks
        #: The number of records in the piece that is running, if one is.
        self.piece_size: int | None = None
        self._held: Held = {}

    def log(self, fx: str, name: str, value: Any, **options: Any) -> None:  # type: ignore[override]
        for form in () if name in _PUBLIC else (name, f"{name}_step", f"{name}_epoch"):
            if form in self._watched:
                raise DpgradError(
                    f"{self._watched[form]} reads {form!r}, which {fx} logs from the training records without noise. "
                    "Have it read a metric that a validation hook logs from other records."
                )
        if self.piece_size is None:
            super().log(fx, name, value, **options | (_SYNCED if name == "epsilon" else {}))
        elif isinstance(value, Tensor):
            values, _ = self._held.setdefault((fx, name), ([], options))
            values.append((untraced_copy(value), options["batch_size"] or self.piece_size))
        else:
            if not self._is_live(fx, name):
                self._held[fx, name] = [], options
            super().log(fx, name, value, **options | _SYNCED)  # A Metric has its own way to synchronise.

    def end_draw(self) -> None:
        """Log what the pieces have logged."""
        if self.piece_size is None:  # The draw was empty, and Lightning would log the last one's values again.
            for metric in self.values():
                if metric.meta.fx == "training_step":
                    metric._forward_cache = None
        held, self._held, self.piece_size = self._held, {}, None
        for (fx, name), (values, options) in (held | self._from_all_ranks(held)).items():
            if values:
                reduction = str(getattr(options["reduce_fx"], "__name__", options["reduce_fx"])).lower()
                records = sum(size for _, size in values)
                super().log(fx, name, joined(values, reduction), **options | {"batch_size": records})
            elif not self._is_live(fx, name):
                # Another rank has logged a Metric, and will wait for this one's state at the end of the epoch.
                super().log(fx, name, self._module.get_submodule(options["metric_attribute"]), **options)

    def valid_items(self) -> Iterator[tuple[str, Any]]:  # type: ignore[override]
        # Metrics are synchronised in this order, and a rank whose first draw was empty has met them in another.
        items = super().valid_items()
        return items if self._ranks.size == 1 else iter(sorted(items, key=lambda item: item[0]))

    def _is_live(self, fx: str, name: str) -> bool:
        return f"{fx}.{name}" in self and not self[f"{fx}.{name}"].has_reset

    def _from_all_ranks(self, held: Held) -> Held:
        """Return what the ranks must all log. Lightning's own exchange would wait for a rank with no records."""
        if self._ranks.size == 1:
            return {}
        own = {key: entry for key, entry in held.items() if entry[1]["sync_dist"] or not entry[0]}
        if not self._ranks.maximum([len(own)])[0]:
            return {}
        sent = {
            key: ([(value.cpu(), size) for value, size in values], options | _SYNCED)
            for key, (values, options) in own.items()
        }
        merged: Held = {}
        for theirs in self._ranks.gather(sent):
            for key, (values, options) in theirs.items():
                merged.setdefault(key, ([], options))[0].extend(values)
        return merged
