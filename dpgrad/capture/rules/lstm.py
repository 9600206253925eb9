"""The time loop of a plain LSTM layer as one autograd node, since a node for each gate and step costs double.

Each step computes, with `gates` in torch's order of input, forget, candidate and output:

    gates  = from_input[t] + hidden @ weight.T
    cell   = sigmoid(forget) * cell + sigmoid(input) * tanh(candidate)
    hidden = sigmoid(output) * tanh(cell)
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable


class LSTMLoop(torch.autograd.Function):
    """Runs all time steps of one layer in one direction."""

    @staticmethod
    def forward(
        ctx: Any, from_input: Tensor, hidden: Tensor, cell: Tensor, weight: Tensor, previous_hidden: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Return the [T, B, H] outputs and the last [B, H] cell state.

        `from_input` is the input's [T, B, 4H] term of the gates, and `hidden` and `cell` are the initial state.
        `weight` gets no gradient. Its tap needs the hidden state that it multiplied at each step, which is written to
        the [T, B, H] buffer `previous_hidden`.
        """
        steps, sequences, width = previous_hidden.shape
        # The loop fills these. `gates` ends up holding the gates after their activations.
        gates = from_input.new_empty(steps, sequences, 4 * width)
        outputs = torch.empty_like(previous_hidden)
        cells = previous_hidden.new_empty(steps + 1, sequences, width)  # The initial one comes first.
        tanh_cells = torch.empty_like(previous_hidden)
        previous_hidden[0] = hidden
        cells[0] = cell
        transposed_weight = weight.T.contiguous()

        # Iterating over a tensor makes all its steps' views in one call, which is faster than indexing in the loop.
        gates_by_step = zip(gates, *gates.chunk(4, 2), strict=True)
        by_step = zip(from_input, gates_by_step, cells[1:], tanh_cells, outputs, strict=True)
        for input_term, step_gates, new_cell, tanh_cell, output in by_step:
            all_gates, input_gate, forget_gate, candidate, output_gate = step_gates
            torch.addmm(input_term, hidden, transposed_weight, out=all_gates)
            # One sigmoid covers all four gates, so the candidate's tanh is taken before it and put back after it.
            tanh_candidate = candidate.tanh()
            all_gates.sigmoid_()
            candidate.copy_(tanh_candidate)
            cell = torch.mul(forget_gate, cell, out=new_cell)
            cell.addcmul_(input_gate, tanh_candidate)
            torch.tanh(cell, out=tanh_cell)
            hidden = torch.mul(output_gate, tanh_cell, out=output)

        previous_hidden[1:] = outputs[:-1]
        ctx.save_for_backward(gates, cells, tanh_cells, weight)
        return outputs, cell.clone()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, output_grads: Tensor, cell_grad: Tensor) -> tuple[Tensor | None, ...]:
        """Return the gradients of `from_input` and of the initial state."""
        gates, cells, tanh_cells, weight = ctx.saved_tensors
        input_gates, forget_gates, candidates, output_gates = gates.chunk(4, 2)
        # Given (factor, y), each of these multiplies `factor` by the activation's slope where its result is y.
        sigmoid_backward = torch.ops.aten.sigmoid_backward
        tanh_backward = torch.ops.aten.tanh_backward

        # Whatever does not depend on later steps is computed for all steps at once. So `gate_grads` starts as the
        # slopes of the cell by the first three gates, and of the hidden state by the output gate.
        gate_grads = torch.empty_like(gates)
        input_gate_grads, forget_gate_grads, candidate_grads, output_gate_grads = gate_grads.chunk(4, 2)
        sigmoid_backward.grad_input(candidates, input_gates, grad_input=input_gate_grads)
        sigmoid_backward.grad_input(cells[:-1], forget_gates, grad_input=forget_gate_grads)
        tanh_backward.grad_input(input_gates, candidates, grad_input=candidate_grads)
        sigmoid_backward.grad_input(tanh_cells, output_gates, grad_input=output_gate_grads)
        cell_gate_grads = gate_grads.unflatten(2, (4, -1))[:, :, :3]  # The first three gates', as [T, B, 3, H].
        cell_slopes = tanh_backward(output_gates, tanh_cells)  # Of the hidden state by the cell.

        # Going back in time, each step multiplies its slopes by the gradients of its cell and its hidden state.
        by_step = zip(
            output_grads, cell_slopes, cell_gate_grads, output_gate_grads, forget_gates, gate_grads, strict=True
        )
        later_gate_grad = None
        for output_grad, cell_slope, cell_gate_grad, output_gate_grad, forget_gate, gate_grad in reversed([*by_step]):
            hidden_grad = output_grad
            if later_gate_grad is not None:
                hidden_grad = torch.addmm(output_grad, later_gate_grad, weight)
            cell_grad = torch.addcmul(cell_grad, hidden_grad, cell_slope)
            cell_gate_grad.mul_(cell_grad[:, None])
            output_gate_grad.mul_(hidden_grad)
            cell_grad.mul_(forget_gate)  # It is now the gradient of the step before's cell.
            later_gate_grad = gate_grad

        initial_hidden_grad = gate_grads[0] @ weight
        return gate_grads, initial_hidden_grad, cell_grad, None, None
