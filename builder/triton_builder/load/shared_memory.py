"""System shared memory, so that tensors do not travel with their requests."""

import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing.shared_memory import SharedMemory

import numpy as np

from triton_builder.cases import Arrays
from triton_builder.errors import InputError, MachineError
from triton_builder.load.transports import Placement, RequestFailed, Transport

ALIGNMENT = 64


class Region:
    """Slots side by side, each laid out like one set of arrays."""

    def __init__(self, memory: SharedMemory, slots: Sequence[Arrays]) -> None:
        self._memory, self._slots = memory, slots
        self._offsets = offsets_of(slots)[0]

    def placement(self, slot: int) -> Placement:
        return {
            name: {
                "shared_memory_region": self._memory.name,
                "shared_memory_offset": self._offsets[slot, name],
                "shared_memory_byte_size": array.nbytes,
            }
            for name, array in self._slots[slot].items()
        }

    def fill(self, slot: int) -> None:
        for name, array in self._slots[slot].items():
            self._bytes(slot, name)[:] = array.tobytes()

    def read(self, slot: int) -> Arrays:
        return {
            name: np.frombuffer(bytes(self._bytes(slot, name)), like.dtype).reshape(like.shape)
            for name, like in self._slots[slot].items()
        }

    def _bytes(self, slot: int, name: str) -> memoryview:
        assert self._memory.buf is not None
        return self._memory.buf[self._offsets[slot, name] :][: self._slots[slot][name].nbytes]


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
def registered(transport: Transport, slots: Sequence[Arrays]) -> Iterator[Region]:
    size = max(offsets_of(slots)[1], ALIGNMENT)
    with ExitStack() as stack:
        memory = SharedMemory(f"triton_builder_{uuid.uuid4().hex[:14]}", create=True, size=size)
        stack.callback(memory.unlink)
        stack.callback(memory.close)
        try:
            transport.register(memory.name, size)
        except RequestFailed as error:
            fix = "The server must run on this machine, share its /dev/shm, and allow clients' shared memory."
            raise MachineError(f"Triton cannot use this process's shared memory: {error}", fix) from error
        try:
            yield Region(memory, slots)
        finally:
            with suppress(RequestFailed):
                transport.unregister(memory.name)
