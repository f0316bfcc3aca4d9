"""Lets models that export the same module, as in two formats or precisions, share PyTorch's answers."""

import hashlib

from triton_builder.core.cases import Arrays
from triton_builder.spec.project import Project
from triton_builder.system.digests import digest_of

SAME_CALL_KEYS = {"source", "module", "method", "inputs", "constants", "outputs", "batch_axis"}
MOST_BYTES = 2**29


class SharedAnswers:
    """A model never gets its own answer back, since a check may run it again to see whether it repeats itself."""

    def __init__(self, project: Project, device: str) -> None:
        # On a GPU, the reference of some formats computes attention with another kernel.
        keys = SAME_CALL_KEYS if device == "cpu" else SAME_CALL_KEYS | {"format"}
        calls = {
            name: model.model_dump_json(include=keys)
            for name, model in project.spec.models.items()
            # A hook may patch a class, and so change what the module does from then on.
            if model.source and not (model.state or model.has_own_code or project.is_prepared(name))
        }
        self._calls = {name: call for name, call in calls.items() if list(calls.values()).count(call) > 1}
        self._answers: dict[str, tuple[list[str], Arrays]] = {}  # with the models that have had each
        self._room = MOST_BYTES

    def take(self, name: str, inputs: Arrays) -> Arrays | None:
        if name not in self._calls:
            return None
        takers, outputs = self._answers.get(self._key(name, inputs), ([name], {}))
        if name in takers:
            return None
        takers.append(name)
        return dict(outputs)

    def offer(self, name: str, inputs: Arrays, outputs: Arrays) -> None:
        size = sum(array.nbytes for array in outputs.values())
        if name in self._calls and size <= self._room and (key := self._key(name, inputs)) not in self._answers:
            self._answers[key] = [name], dict(outputs)
            self._room -= size

    def _key(self, name: str, inputs: Arrays) -> str:
        arrays = {
            tensor: [array.shape, array.dtype.name, hashlib.sha256(array.tobytes()).hexdigest()]
            for tensor, array in inputs.items()
        }
        return digest_of([self._calls[name], arrays])
