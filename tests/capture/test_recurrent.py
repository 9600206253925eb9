"""Packed sequences whose input or initial state does not come from the records."""

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pack_sequence

import dpgrad
from tests.oracle import assert_exact, assert_same, one_record_grads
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


def encoder(initial_state):
    def encode(m, x, lengths):
        packed = pack_padded_sequence(x, lengths.cpu(), batch_first=True, enforce_sorted=False)
        return m.rnn(packed, initial_state(m, x))[1][0]

    return Lambda(encode, start=(1, 1, 4), rnn=nn.GRU(2, 4)).double()


def sequences(*lengths):
    return [torch.randn(len(lengths), 3, 2, dtype=torch.float64), torch.tensor(lengths)]


SHARED_STATES = {
    "zeros": lambda m, x: x.new_zeros(1, len(x), 4),
    "constant": lambda m, x: torch.arange(4.0).to(x).repeat(1, len(x), 1),
    "repeated": lambda m, x: m.start.repeat(1, len(x), 1),
    "expanded": lambda m, x: m.start.tanh().expand(-1, len(x), -1).contiguous(),
}


@pytest.mark.parametrize("state", SHARED_STATES)
@pytest.mark.parametrize("lengths", [(1, 3, 2, 1), (3, 2, 1), (1, 2), (2,)], ids=str)
def test_initial_state_that_all_records_share_may_be_sorted_with_them(state, lengths):
    assert_exact(encoder(SHARED_STATES[state]), sequences(*lengths))


def test_initial_state_that_differs_by_place_is_refused():
    model = encoder(lambda m, x: torch.arange(len(x)).to(x)[None, :, None].repeat(1, 1, 4))
    with pytest.raises(dpgrad.DpgradError, match="`sort`"):
        assert_exact(model, sequences(1, 3, 2))
