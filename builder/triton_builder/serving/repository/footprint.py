"""Estimates the memory that a model needs Triton to set aside. The server's flags add these up."""

from collections.abc import Collection

from triton_builder.core.contract import Contract, Tensor, item_size
from triton_builder.core.manifest import Manifest
from triton_builder.serving.api.settings import MAX_BODY_BYTES

JSON_FACTOR = 6  # as text, a number takes up to this many times its bytes
POOL_GROWTH = 3  # a model's pool in /dev/shm never shrinks, and grows by a whole request when that finds no room
# A cache is held by the task, copied for each call, and written anew while it is rearranged.
CACHE_COPIES = 3


def request_bytes(manifest: Manifest) -> int:
    """Returns the size of the largest HTTP request that a client sends to a model."""
    if manifest.task:
        return MAX_BODY_BYTES
    return JSON_FACTOR * _input_bytes(manifest, manifest.contract.for_clients)


def shared_memory_bytes(manifest: Manifest) -> int:
    """Returns what one instance passes through /dev/shm, as every Python model does, and any on the embedded server."""
    contract = manifest.contract
    inputs = POOL_GROWTH * MAX_BODY_BYTES if manifest.task else _input_bytes(manifest, contract)
    return inputs + _bytes_of(contract, contract.outputs)


def cache_bytes(decoder: Manifest) -> int:
    """Returns what one instance of a decoding task needs for its key-value cache, with every row at full length."""
    return CACHE_COPIES * _bytes_of(decoder.contract, decoder.contract.inputs)


def _input_bytes(manifest: Manifest, contract: Contract) -> int:
    """For axes with no dim, it relies on the largest checked request. That has the state too, which no client sends."""
    checked = 0 if manifest.contract.state else manifest.largest_request
    return max(_bytes_of(contract, contract.inputs), checked)


def _bytes_of(contract: Contract, tensors: Collection[Tensor]) -> int:
    return sum(contract.most_elements(tensor) * item_size(tensor.dtype) for tensor in tensors)
