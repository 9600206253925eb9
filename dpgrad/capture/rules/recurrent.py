"""RNN, LSTM and GRU. torch's fused kernels hide the gates' gradients, so trainable layers are unrolled here.

Shapes use T for time steps, B for sequences, I for input features and H for hidden features. A *state* is the list
[hidden] or, for an LSTM, [hidden, cell].
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from dpgrad._base.containers import tensors_in
from dpgrad._base.devices import upload
from dpgrad.capture.autocasting import cast_input
from dpgrad.capture.call import CapturedCall
from dpgrad.capture.delivery import leaves_of
from dpgrad.capture.first_order_only import with_first_order_gradient
from dpgrad.capture.rules.layers import tap_affine
from dpgrad.capture.rules.lone_records import takes_ordinary_gradient
from dpgrad.capture.rules.lstm import LSTMLoop
from dpgrad.capture.taps import spread
from dpgrad.tracing.scope import current, where
from dpgrad.tracing.storage import set_tag, tag_of
from dpgrad.tracing.tags import Mixed, Rows, Tag, rows_with_owners
from dpgrad.tracing.tracer import untraced

# --- One time step ---

#: Returns the next state, given `x @ w_ih.T + b_ih`, `hidden @ w_hh.T + b_hh` and the last state.
Gates = Callable[[Tensor, Tensor, Sequence[Tensor]], list[Tensor]]


def _lstm(from_input: Tensor, from_hidden: Tensor, state: Sequence[Tensor]) -> list[Tensor]:
    input_gate, forget_gate, candidate, output_gate = (from_input + from_hidden).chunk(4, -1)
    kept_cell = forget_gate.sigmoid() * state[1]
    cell = torch.addcmul(kept_cell, input_gate.sigmoid(), candidate.tanh())
    hidden = output_gate.sigmoid() * cell.tanh()
    return [hidden, cell]


def _gru(from_input: Tensor, from_hidden: Tensor, state: Sequence[Tensor]) -> list[Tensor]:
    input_reset, input_update, input_candidate = from_input.chunk(3, -1)
    hidden_reset, hidden_update, hidden_candidate = from_hidden.chunk(3, -1)
    reset_gate = (input_reset + hidden_reset).sigmoid()
    candidate = torch.addcmul(input_candidate, reset_gate, hidden_candidate).tanh()
    update_gate = (input_update + hidden_update).sigmoid()
    return [candidate + update_gate * (state[0] - candidate)]


def _rnn_tanh(from_input: Tensor, from_hidden: Tensor, state: Sequence[Tensor]) -> list[Tensor]:
    return [(from_input + from_hidden).tanh()]


def _rnn_relu(from_input: Tensor, from_hidden: Tensor, state: Sequence[Tensor]) -> list[Tensor]:
    return [(from_input + from_hidden).relu()]


#: By the name of the torch function that runs a whole sequence.
_GATES: dict[str, Gates] = {"lstm": _lstm, "gru": _gru, "rnn_tanh": _rnn_tanh, "rnn_relu": _rnn_relu}
SEQUENCE_CALLS = frozenset(getattr(torch, name) for name in _GATES)
CELL_CALLS = frozenset(getattr(torch, f"{name}_cell") for name in _GATES)


def cell(func: Any, x: Tensor, hx: Any, w_ih: Tensor, w_hh: Tensor, b_ih: Any = None, b_hh: Any = None) -> Any:
    """Compute one of `CELL_CALLS` from simpler calls, which are captured and traced one by one."""
    gates = _GATES[func.__name__.removesuffix("_cell")]
    state = tensors_in(hx)
    from_input = F.linear(x, w_ih, b_ih)
    from_hidden = F.linear(state[0], w_hh, b_hh)
    state = gates(from_input, from_hidden, state)
    return tuple(state) if len(state) > 1 else state[0]


# --- Unrolling ---


class _Options(NamedTuple):
    """The arguments of a sequence call that follow the initial state, in torch's order."""

    #: The weights of every layer and direction, one after another.
    weights: Sequence[Tensor]
    has_biases: bool
    num_layers: int
    dropout: float
    training: bool
    bidirectional: bool


class _Weights(NamedTuple):
    """The weights of one layer in one direction."""

    w_ih: Tensor
    w_hh: Tensor
    b_ih: Tensor | None
    b_hh: Tensor | None
    #: The projection of an LSTM with `proj_size`.
    w_hr: Tensor | None


def _weights_at(options: _Options, index: int, count: int) -> _Weights:
    """Return the weights at `index` among the `count` pairs of a layer and a direction."""
    length = len(options.weights) // count
    own = options.weights[index * length : (index + 1) * length]
    b_ih, b_hh = own[2:4] if options.has_biases else (None, None)
    # The other weights come in pairs, so an odd number means that the last is a projection.
    w_hr = own[-1] if length % 2 else None
    return _Weights(own[0], own[1], b_ih, b_hh, w_hr)


class _RecurrentLinear:
    """A linear layer that is applied at every time step, with one tap for all steps.

    The tap is on the biases, expanded to [T, B, features]. Each step adds its product to its own slice of them, so the
    tap gets the gradients of all steps' outputs. It finds their inputs in a buffer that the steps fill.
    """

    def __init__(self, call: CapturedCall, rows: Rows, like: Tensor, weight: Tensor, bias: Tensor | None) -> None:
        steps, sequences = like.shape[:2]
        out_features, in_features = weight.shape
        # `like` has the type that autocast multiplies in. Autocast would cast a detached weight anew at every step.
        self._weight = call.detach(weight).to(like.dtype).T
        self._inputs = like.new_zeros(steps, sequences, in_features)
        detached_bias = like.new_zeros(()) if bias is None else call.detach(bias).to(like.dtype)
        biases = detached_bias.expand(steps, sequences, out_features)
        self._biases = tap_affine(call, biases, rows, self._inputs, weight, bias).unbind()

    def __call__(self, step: int, x: Tensor) -> Tensor:
        # The tap has saved this buffer. Writing through `.data` keeps autograd from refusing it as changed in place.
        self._inputs.data[step] = x.detach()
        return torch.addmm(self._biases[step], x, self._weight)


def _run_plain_lstm(
    call: CapturedCall, rows: Rows, x: Tensor, state: list[Tensor], weights: _Weights, reverse: bool
) -> tuple[Tensor, list[Tensor]]:
    """Run one LSTM layer as `_run_direction` does, but with its time loop in a single autograd node."""
    w_ih, w_hh, b_ih, b_hh, _ = weights
    x = x.flip(0) if reverse else x.contiguous()
    previous_hidden = x.new_empty(*x.shape[:2], w_hh.shape[1])  # `LSTMLoop` fills it.
    both_biases = x.new_zeros(()) if b_ih is None else call.detach(b_ih) + call.detach(b_hh)
    biases = both_biases.expand(*x.shape[:2], len(w_ih))
    # A gate adds the biases to the input's term and the hidden state's. So all have one gradient, which both taps get.
    biases = tap_affine(call, biases, rows, x, w_ih, b_ih)
    biases = tap_affine(call, biases, rows, previous_hidden, w_hh, b_hh)
    outputs, last_cell = LSTMLoop.apply(biases, x, *state, call.detach(w_ih), call.detach(w_hh), previous_hidden.data)
    in_time_order = outputs.flip(0) if reverse else outputs
    return in_time_order, [outputs[-1], last_cell]


def _run_direction(
    call: CapturedCall,
    rows: Rows,
    x: Tensor,
    state: list[Tensor],
    weights: _Weights,
    running: Tensor | None,
    reverse: bool,
) -> tuple[Tensor, list[Tensor]]:
    """Run one layer in one direction over [T, B, I] `x`. Return its [T, B, H] outputs and its last state.

    Where [T, B, 1] `running` is False, the state stays as it is.
    """
    gates = _GATES[call.func.__name__]
    is_plain_lstm = gates is _lstm and running is None and weights.w_hr is None
    # `LSTMLoop` gives the weights no ordinary gradient, and does not convert types for autocast.
    needs_ordinary_grad = call.detach(weights.w_ih).requires_grad or call.detach(weights.w_hh).requires_grad
    # Nor has it a second derivative, which an empty draw must have, since pieces of one record do.
    is_empty_draw = rows.batch.fills is not None
    if is_plain_lstm and not (needs_ordinary_grad or is_empty_draw or torch.is_autocast_enabled(x.device.type)):
        return _run_plain_lstm(call, rows, x, state, weights, reverse)

    x = cast_input(x)
    from_input = F.linear(x, call.detach(weights.w_ih), call.detach(weights.b_ih))
    from_input = tap_affine(call, from_input, rows, x, weights.w_ih, weights.b_ih)
    hidden_linear = _RecurrentLinear(call, rows, from_input, weights.w_hh, weights.b_hh)
    projection = None
    if weights.w_hr is not None:
        projection = _RecurrentLinear(call, rows, from_input, weights.w_hr, None)

    from_input_by_step = from_input.unbind()
    steps = range(len(x))
    outputs = []
    for step in reversed(steps) if reverse else steps:
        from_hidden = hidden_linear(step, state[0])
        new_state = gates(from_input_by_step[step], from_hidden, state)
        if projection is not None:
            new_state[0] = projection(step, new_state[0])
        if running is not None:
            new_state = [torch.where(running[step], new, old) for new, old in zip(new_state, state, strict=True)]
        state = new_state
        outputs.append(state[0])
    if reverse:
        outputs.reverse()
    return torch.stack(outputs), state


def _unroll(
    call: CapturedCall, rows: Rows, x: Tensor, state: list[Tensor], running: Tensor | None, options: _Options
) -> list[Tensor]:
    """Run all layers over [T, B, I] `x`. Return the last layer's outputs, followed by the parts of the last state."""
    directions = 2 if options.bidirectional else 1
    last_states = []
    for layer in range(options.num_layers):
        if layer > 0 and options.dropout and options.training:
            x = F.dropout(x, options.dropout)
        outputs = []
        for direction in range(directions):
            index = layer * directions + direction
            weights = _weights_at(options, index, options.num_layers * directions)
            initial_state = [part[index] for part in state]
            output, last_state = _run_direction(call, rows, x, initial_state, weights, running, reverse=direction == 1)
            outputs.append(output)
            last_states.append(last_state)
        x = torch.cat(outputs, 2) if options.bidirectional else outputs[0]
    stacked_state = [torch.stack(parts) for parts in zip(*last_states, strict=True)]
    return [x, *stacked_state]


# --- Tags. A sequence call's rows are worked out for [T, B, ...] tensors, so on axis 1. ---


def _running_mask(batch_sizes: Tensor) -> Tensor:
    """Return [T, B]: whether each sequence of a packed batch is still running at each step."""
    return torch.arange(int(batch_sizes[0]), device="cpu") < batch_sizes[:, None]


def _unpacked_tag(packed_tag: Tag | None, running: Tensor) -> Tag | None:
    """Return the tag that packed data has once it is padded to [T, B, ...]."""
    if not isinstance(packed_tag, Rows) or packed_tag.batch.size <= 1:
        return packed_tag
    step_owners = packed_tag.row_owners(int(running.sum()))
    # Packed data starts with the first step of every sequence. Each later step must come from the same record.
    sequence_owners = step_owners[: running.shape[1]]
    if packed_tag.axis in (0, None) and torch.equal(sequence_owners.expand_as(running)[running], step_owners):
        rows = rows_with_owners(packed_tag.batch, 1, sequence_owners, packed_tag.guess)
        return None if rows is None else rows.doubted(packed_tag.doubt)
    return Mixed(f"a packed sequence in {where()} holds steps of different records")


def _packed_tag(tag: Tag | None, running: Tensor) -> Tag | None:
    """Return the tag that [T, B, ...] data has once it is packed."""
    if not isinstance(tag, Rows) or tag.axis is None:
        return tag
    sequence_owners = tag.row_owners(running.shape[1])
    step_owners = sequence_owners.expand_as(running)[running]
    rows = rows_with_owners(tag.batch, 0, step_owners, tag.guess)
    return None if rows is None else rows.doubted(tag.doubt)


def _transposed_tag(tag: Tag | None) -> Tag | None:
    """Return the tag that a tensor has once its first two axes are swapped."""
    if isinstance(tag, Rows) and tag.axis in (0, 1):
        return tag.on(1 - tag.axis)
    return tag


def _joined_tag(tags: list[Tag | None]) -> Tag | None:
    """Return the tag of a recurrence's results, from the `tags` of its [T, B, I] input and its initial state."""
    joined: Rows | None = None
    for tag in tags:
        if tag is None:
            continue
        if isinstance(tag, Mixed):
            return Mixed(tag.reason, unknown=tag.unknown, remedy=tag.remedy)
        if not isinstance(tag, Rows) or tag.axis not in (1, None):
            joined = None
        elif joined is None:
            joined = tag
        else:
            joined = joined.join(tag)
        if joined is None:
            return Mixed(f"the recurrence in {where()} runs across records (check batch_first)")
    return joined


# --- The calls ---


def is_packed(call: CapturedCall) -> bool:
    """Return whether one of `SEQUENCE_CALLS` is on a packed sequence. These are the two forms of its arguments:

    padded: (input, state, weights, has_biases, num_layers, dropout, training, bidirectional, batch_first)
    packed: (data, batch_sizes, state, weights, has_biases, num_layers, dropout, training, bidirectional)
    """
    return isinstance(call.args[3], (list, tuple))


def capture_sequence(call: CapturedCall) -> Any:
    """Capture one of `SEQUENCE_CALLS`, and tag its results: the outputs and the parts of the last state."""
    if is_packed(call):
        x, batch_sizes, initial_state, *other_args = call.args
        batch_first = False
    else:
        x, initial_state, *other_args, batch_first = call.args
        batch_sizes = None
    state = tensors_in(initial_state)
    options = _Options(*other_args)

    with untraced():
        running = None if batch_sizes is None else _running_mask(batch_sizes)
        input_tag = tag_of(x)
        if running is not None:
            input_tag = _unpacked_tag(input_tag, running)
        elif batch_first:
            input_tag = _transposed_tag(input_tag)
        tag = _joined_tag([input_tag, *map(tag_of, state)])
        if isinstance(tag, Mixed):
            current.misguessed = True  # If guessed rows caused the mixing, the call is made again without them.
        if not call.are_shared(*options.weights):
            tag = Mixed(f"the recurrent weights in {where()} depend on the records")

        if not isinstance(tag, Rows) or not call.sources:
            results = call.func(*call.args)
        elif tag.axis is None and takes_ordinary_gradient(call, tag):
            results = call.run(lambda source: spread(source, tag, 0, 0))
        else:
            results = _capture_unrolled(call, tag, x, state, running, options, batch_first)

        output_tag = tag
        if running is not None:
            output_tag = _packed_tag(tag, running)
        elif batch_first:
            output_tag = _transposed_tag(tag)

    if isinstance(tag, Rows):
        tag.batch.used = True
    outputs, *last_state = results
    set_tag(outputs, output_tag)
    for part in last_state:
        set_tag(part, tag)
    return (outputs, *last_state)


def _capture_unrolled(
    call: CapturedCall,
    rows: Rows,
    x: Tensor,
    state: list[Tensor],
    running: Tensor | None,
    options: _Options,
    batch_first: bool,
) -> list[Tensor]:
    """Return the results of `_unroll`, for an input and outputs in the caller's layout."""
    sequences = state[0].shape[1]

    def guarded(tensor: Tensor) -> Tensor:
        """Keep the gradient of an input from being differentiated: the recurrent weights have no tap for that."""
        if call.sources_among(tensor) or rows.batch.fills is not None:
            return tensor
        weights = list(call.sources.values())
        return with_first_order_gradient(tensor, weights[0].name, leaves_of(weights))

    x = guarded(x)
    state = [guarded(part) for part in state]

    def spread_if_source(tensor: Tensor, from_end: int) -> Tensor:
        """Give each sequence its own copy of an input or an initial state that is learned."""
        sources = call.sources_among(tensor)
        return spread(sources[0], rows, from_end, sequences) if sources else tensor

    if running is None:
        x = spread_if_source(x, from_end=3 if batch_first else 2)
    elif sources := call.sources_among(x):
        # Packed data has a row for each step of each sequence, and the sequences differ in length.
        step_rows = _packed_tag(rows, running)
        assert isinstance(step_rows, Rows)
        x = spread(sources[0], step_rows, from_end=2, length=len(x))
    state = [spread_if_source(part, from_end=2) for part in state]

    if running is not None:
        # Indexing with the mask itself would wait for a device.
        steps, sequences_at_step = upload(running.nonzero(), x.device).unbind(1)
        padded = x.new_zeros(*running.shape, x.shape[1]).index_put((steps, sequences_at_step), x)
        outputs, *last_state = _unroll(call, rows, padded, state, upload(running, x.device)[..., None], options)
        return [outputs[steps, sequences_at_step], *last_state]
    if batch_first:
        outputs, *last_state = _unroll(call, rows, x.transpose(0, 1), state, None, options)
        return [outputs.transpose(0, 1), *last_state]
    return _unroll(call, rows, x, state, None, options)


def unpack(call: CapturedCall) -> tuple[Tensor, Tensor]:
    """Make the call behind `pad_packed_sequence`, and tag its results.

    The tracer cannot follow it, because it cuts its input into time steps.
    """
    data, batch_sizes, batch_first = call.args[:3]
    with untraced():
        padded, lengths = call.func(*call.args)
        time_first_tag = _unpacked_tag(tag_of(data), _running_mask(batch_sizes))
    batch_first_tag = _transposed_tag(time_first_tag)
    set_tag(padded, batch_first_tag if batch_first else time_first_tag)
    set_tag(lengths, batch_first_tag)
    return padded, lengths
