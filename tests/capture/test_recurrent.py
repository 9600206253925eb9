"""A recurrence whose packed input is learned, and which gets the records through its initial state."""

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_sequence

import dpgrad
from tests.oracle import assert_same, one_record_grads
from tests.toy_models import Lambda


def decode(m, start, lengths):
    lengths = lengths.tolist()
    is_sorted = lengths == sorted(lengths, reverse=True)
    queries = pack_sequence([m.queries[:length] for length in lengths], enforce_sorted=is_sorted)
    hidden = start.expand(2, -1, -1).contiguous()
    state = (hidden, hidden) if isinstance(m.rnn, nn.LSTM) else hidden
    last_state = m.rnn(queries, state)[1]
    return (last_state[0] if isinstance(m.rnn, nn.LSTM) else last_state).sum(0)


def squares(model, start, lengths):
    return model(start, lengths).square().sum()


@pytest.mark.parametrize("layer", [nn.RNN, nn.GRU, nn.LSTM])
@pytest.mark.parametrize("lengths", [(3, 3, 3), (3, 2, 1), (1, 3, 2, 1), (3, 1), (1, 1), (2,)], ids=str)
def test_each_step_of_a_learned_packed_input_belongs_to_its_own_record(layer, lengths):
    model = Lambda(decode, queries=(3, 2), rnn=layer(2, 4, bidirectional=True)).double()
    batch = [torch.randn(len(lengths), 4, dtype=torch.float64), torch.tensor(lengths)]
    expected = one_record_grads(model, squares, batch)
    squares(dpgrad.GradSampleModule(model, loss_reduction="sum"), *batch).backward()
    assert_same({name: p.grad_sample for name, p in model.named_parameters()}, expected)
