"""Passes tensors through system shared memory instead of in the requests."""

import mmap
import os
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress

import numpy as np

from triton_builder.core.cases import Arrays
from triton_builder.core.errors import InputError, MachineError
from triton_builder.serving.client import Client, Placement, RequestFailed

ALIGNMENT = 64


class Region:
    """A shared memory region of consecutive slots, each laid out for one set of arrays."""

    def __init__(self, name: str, memory: mmap.mmap, slots: Sequence[Arrays]) -> None:
        self._name, self._memory, self._slots = name, memory, slots
        self._offsets = offsets_of(slots)[0]

    def placement(self, slot: int) -> Placement:
        return {
            name: (self._name, array.nbytes, self._offsets[slot, name]) for name, array in self._slots[slot].items()
        }

    def fill(self, slot: int) -> None:
        for name, array in self._slots[slot].items():
            self._memory[self._span(slot, name)] = array.tobytes()

    def read(self, slot: int) -> Arrays:
        return {
            name: np.frombuffer(self._memory[self._span(slot, name)], like.dtype).reshape(like.shape)
            for name, like in self._slots[slot].items()
        }

    def _span(self, slot: int, name: str) -> slice:
        return slice(self._offsets[slot, name], self._offsets[slot, name] + self._slots[slot][name].nbytes)


def offsets_of(slots: Sequence[Arrays]) -> tuple[Mapping[tuple[int, str], int], int]:
    offsets, end = {}, 0
    for slot, arrays in enumerate(slots):
        for name, array in arrays.items():
            if array.dtype.kind == "O":
                raise InputError(f"'{name}' is a string, which has no fixed size", "Leave out --shared-memory.")
            offsets[slot, name] = end
            end += -(-array.nbytes // ALIGNMENT) * ALIGNMENT
    return offsets, end


@contextmanager
def registered(client: Client, slots: Sequence[Arrays]) -> Iterator[Region]:
    size = max(offsets_of(slots)[1], ALIGNMENT)
    # Not multiprocessing's SharedMemory, which leaves a process behind. The name goes once Triton has mapped it.
    with tempfile.NamedTemporaryFile(prefix="triton_builder_region_", dir="/dev/shm") as file:
        os.posix_fallocate(file.fileno(), 0, size)  # or a full /dev/shm would end in SIGBUS
        name, memory = os.path.basename(file.name), mmap.mmap(file.fileno(), size)
        try:
            client.register(name, size)
        except RequestFailed as error:
            fix = "The server must run on this machine, share its /dev/shm, and allow clients' shared memory."
            raise MachineError(f"Triton cannot use this process's shared memory: {error}", fix) from error
    with memory:
        try:
            yield Region(name, memory, slots)
        finally:
            with suppress(RequestFailed):
                client.unregister(name)
