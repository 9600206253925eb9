"""The two walks over containers: that of a torch call's arguments, and that of a user's data."""

from collections import OrderedDict, deque, namedtuple
from dataclasses import dataclass
from types import MappingProxyType, SimpleNamespace

import numpy as np
import pytest
import torch
from torch import nn

from dpgrad._base.containers import (
    children,
    copied,
    find_tensors,
    map_tensors,
    members,
    replaced,
    shared_tables,
    substitute,
    tensors_in,
)

Pair = namedtuple("Pair", "first second")


@dataclass(frozen=True)
class Frozen:
    value: object


class Slotted:
    __slots__ = ("__hidden", "unset")

    def __init__(self, value):
        self.__hidden = value


def object_array(value):
    array = np.empty(1, dtype=object)
    array[0] = value
    return array


SEQUENCES = {
    "list": lambda x: [1, x],
    "tuple": lambda x: (None, x, "text"),
    "named tuple": lambda x: Pair(x, 2.0),
    "nested": lambda x: [([], [x])],
    "torch's result tuple": lambda x: torch.return_types.max((x, 0)),
}
OTHER_CONTAINERS = {
    "dict": lambda x: {"x": x},
    "ordered dict": lambda x: OrderedDict(x=x),
    "deque": lambda x: deque([x]),
    "object array": object_array,
    "frozen dataclass": Frozen,
    "object": lambda x: SimpleNamespace(inner=SimpleNamespace(x=x)),
    "object with slots": Slotted,
}
CONTAINERS = SEQUENCES | OTHER_CONTAINERS


def ids(tensors):
    return [id(tensor) for tensor in tensors]


@pytest.mark.parametrize("find", [tensors_in, find_tensors])
def test_both_walks_find_tensors_in_order_with_repeats(find):
    a, b = torch.ones(1), nn.Parameter(torch.ones(1))
    assert ids(find((a, [1, (b, None), "text"], a))) == ids([a, b, a])
    assert ids(find(a)) == ids([a])
    assert find(3) == find(torch.float32) == find(()) == []


@pytest.mark.parametrize("kind", SEQUENCES)
def test_substitute_keeps_the_type_of_a_sequence_and_leaves_the_original(kind):
    old, new = torch.zeros(1), torch.ones(1)
    given = SEQUENCES[kind](old)
    result = substitute(lambda tensor: new, given)
    assert type(result) is type(given) and result == SEQUENCES[kind](new)
    assert ids(tensors_in(given)) == ids([old])


@pytest.mark.parametrize("kind", OTHER_CONTAINERS)
def test_the_walk_of_a_call_follows_nothing_but_lists_and_tuples(kind):
    args = (OTHER_CONTAINERS[kind](torch.ones(1)),)
    assert tensors_in(args) == []
    assert substitute(torch.neg, args) is args


def test_substitute_takes_keyword_arguments_and_keeps_those_without_tensors():
    size, x = torch.Size([1]), torch.ones(1)
    result = substitute(lambda tensor: "replaced", {"out": [x], "size": size})
    assert result == {"out": ["replaced"], "size": size} and result["size"] is size


@pytest.mark.parametrize("kind", CONTAINERS)
def test_map_tensors_keeps_the_type_of_any_container_and_leaves_the_original(kind):
    old, new = torch.zeros(1), torch.ones(1)
    given = CONTAINERS[kind](old)
    result = map_tensors(lambda tensor: new, given)
    assert type(result) is type(given)
    assert (ids(find_tensors(given)), ids(find_tensors(result))) == (ids([old]), ids([new]))
    assert map_tensors(lambda tensor: tensor, given) is given


def test_a_read_only_mapping_becomes_a_dict():
    assert replaced(MappingProxyType({"a": 1, "b": 2}), {"a": 3}) == {"a": 3, "b": 2}


def test_modules_functions_and_numeric_arrays_are_not_containers():
    def function():
        pass

    function.table = torch.ones(1)
    assert [members(each) for each in (nn.Linear(1, 1), function, torch, np.ones(2), "text")] == [None] * 5


def test_an_objects_children_leave_out_plain_attributes_cycles_and_deep_nesting():
    x = torch.ones(1)
    deep = x
    for _ in range(7):
        deep = [deep]
    record = SimpleNamespace(x=x, name="text", deep=deep, shallower=deep[0])
    record.dataset = SimpleNamespace(table=x, records=[record])
    assert list(members(record)) == ["x", "name", "deep", "shallower", "dataset"]
    assert list(children(record)) == ["x", "shallower"]


@pytest.mark.parametrize("kind", CONTAINERS)
def test_a_copy_can_be_written_to(kind):
    x = torch.zeros(1)
    (duplicate,) = find_tensors(copied(CONTAINERS[kind](x)))
    duplicate.add_(1)
    assert (x.item(), duplicate.item()) == (0, 1)


def test_a_copy_keeps_what_is_shared_or_cannot_be_copied(tmp_path):
    table, array = torch.ones(1), np.ones(1)
    with (tmp_path / "file").open("w") as file:
        result = copied([table, file, len, array], shared={id(table)})
    assert ids(result[:3]) == ids([table, file, len])
    assert result[3] == array and not np.shares_memory(result[3], array)


def test_only_large_things_that_several_records_hold_are_tables():
    vocabulary, features = dict.fromkeys(range(257)), torch.zeros(()).expand(1 << 24)
    small = {"labels": list(range(256)), "weights": np.ones(3)}

    def records(count):
        return [SimpleNamespace(ids=list(range(300)), shared=(vocabulary, features, small)) for _ in range(count)]

    assert shared_tables(records(1)) == {}
    assert list(shared_tables(records(2))) == ids([vocabulary])
    assert list(shared_tables(records(3))) == ids([vocabulary, features])


def test_search_enters_each_container_of_a_dense_web_once():
    web = [{"tensor": torch.tensor(number)} for number in range(7)]
    for each in web:
        each["neighbours"] = list(web)
    assert [int(tensor) for tensor in find_tensors(web[0])] == list(range(7))


def test_search_lists_a_shared_containers_tensors_each_time_that_it_occurs():
    shared = [torch.tensor(1)]
    assert [int(tensor) for tensor in find_tensors([shared, torch.tensor(2), {"again": shared}])] == [1, 2, 1]
