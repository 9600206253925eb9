"""The time loop of a plain LSTM layer as one autograd node, since a node for each gate and step costs double."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable


class LSTMLoop(torch.autograd.Function):
    """From the input's [T, B, 4H] terms of the gates and the first state, the [T, B, H] outputs and the last cell.

    `weight` gets no gradient. What it multiplied at each step is written to `earlier`, for its tap.
    """

    @staticmethod
    def forward(
        ctx: Any, from_input: Tensor, hidden: Tensor, cell: Tensor, weight: Tensor, earlier: Tensor
    ) -> tuple[Tensor, Tensor]:
        steps, rows, width = earlier.shape
        gates, outputs = from_input.new_empty(steps, rows, 4 * width), torch.empty_like(earlier)
        cells, squashed = earlier.new_empty(steps + 1, rows, width), torch.empty_like(earlier)
        earlier[0], cells[0], transposed = hidden, cell, weight.T.contiguous()
        each = zip(from_input, gates, *gates.chunk(4, 2), cells[1:], squashed, outputs, strict=True)
        for given, all_gates, write, keep, candidate, show, new_cell, shown, output in each:
            torch.addmm(given, hidden, transposed, out=all_gates)
            proposed = candidate.tanh()
            all_gates.sigmoid_()
            candidate.copy_(proposed)
            cell = torch.mul(keep, cell, out=new_cell).addcmul_(write, proposed)
            hidden = torch.mul(show, torch.tanh(cell, out=shown), out=output)
        earlier[1:] = outputs[:-1]
        ctx.save_for_backward(gates, cells, squashed, weight)
        return outputs, cell.clone()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, output_grads: Tensor, cell_grad: Tensor) -> tuple[Tensor | None, ...]:
        gates, cells, squashed, weight = ctx.saved_tensors
        write, keep, candidate, show = gates.chunk(4, 2)
        sigmoid_slope, tanh_slope = torch.ops.aten.sigmoid_backward, torch.ops.aten.tanh_backward
        # All that does not depend on later steps is computed for every step at once.
        grads = torch.empty_like(gates)
        parts = grads.chunk(4, 2)
        sigmoid_slope.grad_input(candidate, write, grad_input=parts[0])
        sigmoid_slope.grad_input(cells[:-1], keep, grad_input=parts[1])
        tanh_slope.grad_input(write, candidate, grad_input=parts[2])
        sigmoid_slope.grad_input(squashed, show, grad_input=parts[3])
        through_cell = grads.unflatten(2, (4, -1))[:, :, :3]
        each = list(zip(output_grads, tanh_slope(show, squashed), through_cell, parts[3], keep, grads, strict=True))
        later = None
        for output_grad, slope, cell_gates, show_gate, kept, all_gates in reversed(each):
            hidden_grad = output_grad if later is None else torch.addmm(output_grad, later, weight)
            cell_grad = torch.addcmul(cell_grad, hidden_grad, slope)
            cell_gates.mul_(cell_grad[:, None])
            show_gate.mul_(hidden_grad)
            cell_grad, later = cell_grad.mul_(kept), all_gates
        return grads, grads[0] @ weight, cell_grad, None, None
