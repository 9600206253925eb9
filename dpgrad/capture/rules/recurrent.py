"""RNN, LSTM and GRU. torch's fused kernels hide the gates' gradients, so trainable layers are unrolled here."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from dpgrad._base.containers import tensors_in
from dpgrad.capture.call import CapturedCall
from dpgrad.capture.rules.layers import tap_affine
from dpgrad.capture.rules.lstm import LSTMLoop
from dpgrad.capture.taps import spread
from dpgrad.tracing.scope import current, where
from dpgrad.tracing.storage import set_tag, tag_of
from dpgrad.tracing.tags import Mixed, Rows, Tag, rows_with_owners
from dpgrad.tracing.tracer import untraced

#: The next state, from the input's and the hidden state's terms of the gates, and the last state.
Gates = Callable[[Tensor, Tensor, Sequence[Tensor]], list[Tensor]]


def _lstm(from_input: Tensor, from_hidden: Tensor, state: Sequence[Tensor]) -> list[Tensor]:
    write, keep, candidate, show = (from_input + from_hidden).chunk(4, -1)
    cell = torch.addcmul(keep.sigmoid() * state[1], write.sigmoid(), candidate.tanh())
    return [show.sigmoid() * cell.tanh(), cell]


def _gru(from_input: Tensor, from_hidden: Tensor, state: Sequence[Tensor]) -> list[Tensor]:
    (reset_x, keep_x, new_x), (reset_h, keep_h, new_h) = from_input.chunk(3, -1), from_hidden.chunk(3, -1)
    candidate = torch.addcmul(new_x, (reset_x + reset_h).sigmoid(), new_h).tanh()
    return [candidate + (keep_x + keep_h).sigmoid() * (state[0] - candidate)]


_GATES: dict[str, Gates] = {
    "lstm": _lstm,
    "gru": _gru,
    "rnn_tanh": lambda from_input, from_hidden, state: [(from_input + from_hidden).tanh()],
    "rnn_relu": lambda from_input, from_hidden, state: [(from_input + from_hidden).relu()],
}
SEQUENCE_CALLS = frozenset(getattr(torch, name) for name in _GATES)
CELL_CALLS = frozenset(getattr(torch, f"{name}_cell") for name in _GATES)


def cell(func: Any, x: Tensor, hx: Any, w_ih: Tensor, w_hh: Tensor, b_ih: Any = None, b_hh: Any = None) -> Any:
    """Compute one of `CELL_CALLS` from calls that are captured and traced."""
    state = tensors_in(hx)
    state = _GATES[func.__name__.removesuffix("_cell")](F.linear(x, w_ih, b_ih), F.linear(state[0], w_hh, b_hh), state)
    return tuple(state) if len(state) > 1 else state[0]


class _Recurrence:
    """A weight that multiplies something new at every time step, with one tap for all steps."""

    def __init__(self, call: CapturedCall, rows: Rows, like: Tensor, weight: Tensor, bias: Tensor | None) -> None:
        self._weight = call.detach(weight).T
        self._inputs = like.new_zeros(*like.shape[:2], weight.shape[1])
        start = (like.new_zeros(()) if bias is None else call.detach(bias).to(like.dtype)).expand(
            *like.shape[:2], len(weight)
        )
        self._starts = tap_affine(call, start, rows, self._inputs, weight, bias).unbind()

    def __call__(self, step: int, x: Tensor) -> Tensor:
        self._inputs.data[step] = x.detach()  # The tap saved this buffer, and must not take filling it for a change.
        return torch.addmm(self._starts[step], x, self._weight)


def _plain_lstm(
    call: CapturedCall, rows: Rows, x: Tensor, state: list[Tensor], weights: Sequence[Any], reverse: bool
) -> tuple[Tensor, list[Tensor]]:
    w_ih, w_hh, b_ih, b_hh = weights
    x = x.flip(0) if reverse else x.contiguous()
    earlier = x.new_empty(*x.shape[:2], w_hh.shape[1])
    from_input = F.linear(x, call.detach(w_ih), None if b_ih is None else call.detach(b_ih) + call.detach(b_hh))
    # The two terms of a gate are added, so they have the same gradient.
    from_input = tap_affine(call, tap_affine(call, from_input, rows, x, w_ih, b_ih), rows, earlier, w_hh, b_hh)
    outputs, last_cell = LSTMLoop.apply(from_input, *state, call.detach(w_hh), earlier.data)
    return outputs.flip(0) if reverse else outputs, [outputs[-1], last_cell]


def _one_direction(
    call: CapturedCall,
    gates: Gates,
    rows: Rows,
    x: Tensor,
    state: list[Tensor],
    weights: Sequence[Tensor],
    biased: bool,
    running: Tensor | None,
    reverse: bool,
) -> tuple[Tensor, list[Tensor]]:
    """Run one layer over [T, B, I] `x`. Where [T, B, 1] `running` is False, the state stays as it is."""
    b_ih, b_hh = weights[2:4] if biased else (None, None)
    plain = gates is _lstm and running is None and len(weights) % 2 == 0
    if plain and not call.detach(weights[1]).requires_grad and not torch.is_autocast_enabled(x.device.type):
        return _plain_lstm(call, rows, x, state, (*weights[:2], b_ih, b_hh), reverse)
    from_input = tap_affine(call, F.linear(x, call.detach(weights[0]), call.detach(b_ih)), rows, x, weights[0], b_ih)
    recur = _Recurrence(call, rows, from_input, weights[1], b_hh)
    project = _Recurrence(call, rows, from_input, weights[-1], None) if len(weights) % 2 else None
    outputs = list(from_input.unbind())
    for step in reversed(range(len(x))) if reverse else range(len(x)):
        new = gates(outputs[step], recur(step, state[0]), state)
        if project:
            new[0] = project(step, new[0])
        state = new if running is None else [torch.where(running[step], *pair) for pair in zip(new, state, strict=True)]
        outputs[step] = state[0]
    return torch.stack(outputs), state


def _unroll(
    call: CapturedCall, rows: Rows, x: Tensor, state: list[Tensor], running: Tensor | None, options: Sequence[Any]
) -> list[Tensor]:
    weights, biased, layers, dropout, training, bidirectional = options
    directions, finals = 1 + bidirectional, []
    each = len(weights) // (layers * directions)
    for layer in range(layers):
        if layer and dropout and training:
            x = F.dropout(x, dropout)
        outputs = []
        for index in range(layer * directions, (layer + 1) * directions):
            output, final = _one_direction(
                call, _GATES[call.func.__name__], rows, x, [part[index] for part in state],
                weights[index * each : (index + 1) * each], biased, running, reverse=index % directions == 1,
            )  # fmt: skip
            outputs.append(output)
            finals.append(final)
        x = torch.cat(outputs, 2) if bidirectional else outputs[0]
    return [x, *(torch.stack(parts) for parts in zip(*finals, strict=True))]


def _running(batch_sizes: Tensor) -> Tensor:
    """Return [T, B]: whether each sequence of a packed batch has each step."""
    return torch.arange(int(batch_sizes[0]), device="cpu") < batch_sizes[:, None]


def _sequence_rows(data: Tag | None, running: Tensor) -> Tag | None:
    """Return the rows, on axis 1, of the sequences in packed data with tag `data`."""
    if not isinstance(data, Rows) or data.batch.size <= 1:
        return data
    owners = data.row_owners(int(running.sum()))
    first = owners[: running.shape[1]]
    if data.axis in (0, None) and torch.equal(first.expand_as(running)[running], owners):
        rows = rows_with_owners(data.batch, 1, first, data.guess)
        return rows and rows.doubted(data.doubt)
    return Mixed(f"a packed sequence in {where()} holds steps of different records")


def _common_rows(tags: list[Tag | None]) -> Tag | None:
    joined: Rows | None = None
    for tag in tags:
        if isinstance(tag, Mixed):
            return Mixed(tag.reason)
        if tag is not None:
            fits = isinstance(tag, Rows) and tag.axis in (1, None)
            joined = (joined.join(tag) if joined else tag) if isinstance(tag, Rows) and fits else None
            if joined is None:
                return Mixed(f"the recurrence in {where()} runs across records (check batch_first)")
    return joined


def _swapped(tag: Tag | None) -> Tag | None:
    return tag.on(1 - tag.axis) if isinstance(tag, Rows) and tag.axis in (0, 1) else tag


def sequence(call: CapturedCall) -> Any:
    """Capture and tag one of `SEQUENCE_CALLS`."""
    x = call.args[0]
    packed = isinstance(call.args[3], (list, tuple))
    state, options = tensors_in(call.args[1 + packed]), call.args[2 + packed : 8 + packed]
    batch_first = not packed and call.args[8]
    with untraced():
        running = _running(call.args[1]) if packed else None
        own = tag_of(x)
        own = _sequence_rows(own, running) if running is not None else _swapped(own) if batch_first else own
        rows = _common_rows([own, *map(tag_of, state)])
        current.misguessed |= isinstance(rows, Mixed)
        if not call.shared(*options[0]):
            rows = Mixed(f"the recurrent weights in {where()} depend on the records")
        if not isinstance(rows, Rows) or not call.sources:
            results = list(call.func(*call.args))
        elif rows.axis is None:
            results = list(call.run(lambda source: spread(source, rows, 0, 0)))
        else:
            x, *state = (
                spread(call.among(tensor)[0], rows, 3 if place == 0 and batch_first else 2, state[0].shape[1])
                if call.among(tensor) else tensor
                for place, tensor in enumerate((x, *state))
            )  # fmt: skip
            if running is None:
                results = _unroll(call, rows, x.transpose(0, 1) if batch_first else x, state, None, options)
                results[0] = results[0].transpose(0, 1) if batch_first else results[0]
            else:
                mask = running.to(x.device)
                padded = x.new_zeros(*mask.shape, x.shape[1]).index_put((mask,), x)
                results = _unroll(call, rows, padded, state, mask[..., None], options)
                results[0] = results[0][mask]
        output_rows = _swapped(rows) if batch_first else rows
        if running is not None and isinstance(rows, Rows) and rows.axis is not None:
            owners = rows.row_owners(running.shape[1]).expand_as(running)[running]
            packed_rows = rows_with_owners(rows.batch, 0, owners, rows.guess)
            output_rows = packed_rows and packed_rows.doubted(rows.doubt)
    if isinstance(rows, Rows):
        rows.batch.used = True
    for place, result in enumerate(results):
        set_tag(result, rows if place else output_rows)
    return tuple(results)


def unpack(call: CapturedCall) -> tuple[Tensor, Tensor]:
    """Tag `pad_packed_sequence`, which cuts its input into time steps."""
    data, batch_sizes, batch_first = call.args[:3]
    with untraced():
        padded, lengths = call.func(*call.args)
        rows = _sequence_rows(tag_of(data), _running(batch_sizes))
    set_tag(padded, _swapped(rows) if batch_first else rows)
    set_tag(lengths, _swapped(rows))
    return padded, lengths
