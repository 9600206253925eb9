"""Tensors that `fully_shard` has split between ranks. Each function also takes ordinary tensors."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from dpgrad.distributed.ranks import ALONE, Ranks


class ShardLayout(NamedTuple):
    """Who holds the rest of a tensor."""

    #: The ranks with its other shards.
    shards: Ranks
    #: The ranks with the same shard, under hybrid sharding.
    replicas: Ranks


def is_sharded(tensor: Any) -> bool:
    """Return whether `tensor` is a DTensor, without the slow import of that class."""
    return isinstance(tensor, Tensor) and hasattr(type(tensor), "device_mesh")


def layout_of(tensor: Any) -> ShardLayout | None:
    """Return how `tensor` is split, if it is."""
    if not is_sharded(tensor):
        return None
    mesh = tensor.device_mesh
    *replicas, shards = (Ranks.of(mesh.get_group(axis), torch.device(mesh.device_type)) for axis in range(mesh.ndim))
    return ShardLayout(shards, replicas[0] if replicas else ALONE)


def local(tensor: Any) -> Tensor:
    """Return the part of `tensor` that this rank holds."""
    return tensor.detach().to_local() if is_sharded(tensor) else tensor


def shard_of(whole: Any, like: Any) -> Tensor:
    """Return the part of `whole` that this rank holds of `like`."""
    if is_sharded(whole):
        return local(whole.redistribute(placements=like.placements))
    if not is_sharded(like):
        return whole
    mesh, axis, own = like.device_mesh, like.placements[-1].dim, local(like)
    start = -(-like.shape[axis] // mesh.size(mesh.ndim - 1)) * mesh.get_local_rank(mesh.ndim - 1)
    return whole.narrow(axis, min(start, like.shape[axis]), own.shape[axis]).to(own.device, copy=True)


def from_shard(shard: Tensor, like: Any) -> Tensor:
    """Return the tensor that is split as `like` is, and of which this rank holds `shard`."""
    if not is_sharded(like):
        return shard
    # DTensor.from_local would move a shard that has been offloaded to the CPU.
    whole = torch.empty_like(like, dtype=shard.dtype)
    local(whole).copy_(shard)
    return whole
