"""The time loop of a plain LSTM layer as one autograd node, since a node for each gate and step costs double.

Each step computes, with `gates` in torch's order of input, forget, candidate and output:

    gates  = biases + x[t] @ input_weight.T + hidden @ weight.T
    cell   = sigmoid(forget) * cell + sigmoid(input) * tanh(candidate)
    hidden = sigmoid(output) * tanh(cell)
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from dpgrad.grad_samplers.sample_grads import new_matrix


def _new_gates(like: Tensor, steps: int, sequences: int, width: int) -> Tensor:
    """Return an uninitialised [T, B, 4H] tensor. On a CPU, touching new memory costs as much as the activations do."""
    if like.dtype in (torch.float32, torch.float64):
        return new_matrix(like, steps * sequences, 4 * width).view(steps, sequences, 4 * width)
    return like.new_empty(steps, sequences, 4 * width)


class LSTMLoop(torch.autograd.Function):
    """Runs all time steps of one layer in one direction."""

    @staticmethod
    def forward(
        ctx: Any,
        biases: Tensor,
        x: Tensor,
        hidden: Tensor,
        cell: Tensor,
        input_weight: Tensor,
        weight: Tensor,
        previous_hidden: Tensor,
    ) -> tuple[Tensor, Tensor]:
        """Return the [T, B, H] outputs and the last [B, H] cell state.

        `biases` is expanded to [T, B, 4H], so its gradient is that of the gates. `x` is the contiguous [T, B, I] input,
        and `hidden` and `cell` are the initial state. The weights get no gradient. The tap of `weight` needs the hidden
        state that it multiplied at each step, which is written to the [T, B, H] buffer `previous_hidden`.
        """
        steps, sequences, width = previous_hidden.shape
        # `gates` starts as the input's term. The loop adds the hidden state's, and applies the activations in place.
        gates = _new_gates(x, steps, sequences, width)
        torch.addmm(biases.flatten(0, 1), x.flatten(0, 1), input_weight.T, out=gates.flatten(0, 1))
        outputs = torch.empty_like(previous_hidden)
        cells = previous_hidden.new_empty(steps + 1, sequences, width)  # The initial one comes first.
        tanh_cells = torch.empty_like(previous_hidden)
        previous_hidden[0] = hidden
        cells[0] = cell
        transposed_weight = weight.T.contiguous()

        # Iterating over a tensor makes all its steps' views in one call, which is faster than indexing in the loop.
        gates_by_step = zip(gates, gates[..., : 2 * width], *gates.chunk(4, 2), strict=True)
        by_step = zip(gates_by_step, cells[1:], tanh_cells, outputs, strict=True)
        for step_gates, new_cell, tanh_cell, output in by_step:
            all_gates, first_two_gates, input_gate, forget_gate, candidate, output_gate = step_gates
            all_gates.addmm_(hidden, transposed_weight)
            first_two_gates.sigmoid_()
            candidate.tanh_()
            output_gate.sigmoid_()
            cell = torch.mul(forget_gate, cell, out=new_cell)
            cell.addcmul_(input_gate, candidate)
            torch.tanh(cell, out=tanh_cell)
            hidden = torch.mul(output_gate, tanh_cell, out=output)

        previous_hidden[1:] = outputs[:-1]
        ctx.save_for_backward(gates, cells, tanh_cells, input_weight, weight)
        return outputs, cell.clone()

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, output_grads: Tensor, cell_grad: Tensor) -> tuple[Tensor | None, ...]:
        """Return the gradients of the biases, of the input and of the initial state."""
        gates, cells, tanh_cells, input_weight, weight = ctx.saved_tensors
        input_gates, forget_gates, candidates, output_gates = gates.chunk(4, 2)
        # Given (factor, y), each of these multiplies `factor` by the activation's slope where its result is y.
        sigmoid_backward = torch.ops.aten.sigmoid_backward
        tanh_backward = torch.ops.aten.tanh_backward

        # Whatever does not depend on later steps is computed for all steps at once. So `gate_grads` starts as the
        # slopes of the cell by the first three gates, and of the hidden state by the output gate.
        gate_grads = _new_gates(gates, *tanh_cells.shape)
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

        _, needs_input_grad, needs_hidden_grad, *_ = ctx.needs_input_grad
        input_grad = gate_grads @ input_weight if needs_input_grad else None
        initial_hidden_grad = gate_grads[0] @ weight if needs_hidden_grad else None
        return gate_grads, input_grad, initial_hidden_grad, cell_grad, None, None, None
