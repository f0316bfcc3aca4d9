"""Carries the state of sequences, as Triton's core does for its native back ends.

To a back end written in Python, the core hands the initial state with every request, and drops the one returned.
"""

import time
from collections.abc import Iterator, Mapping
from typing import Any, Generic, TypeVar

from triton_builder.serving.backends.mismatch import Mismatch

START, END = 1, 2  # a request's flags
QUEUE_SECONDS = 600
Value = TypeVar("Value")


def unsound_state(config: Mapping[str, Any]) -> Iterator[Mismatch]:
    """Yields why a native back end would refuse this config, or would give wrong answers with it."""
    for state in config.get("sequence_batching", {}).get("state", []):
        name, following = state["input_name"], state["output_name"]
        near, merges = ("state", name), config["max_batch_size"] > 1
        if not state.get("initial_state"):
            problem = f"the state '{name}' has no initial_state, so it would start as uninitialised memory"
            yield Mismatch(problem, "Give it one, such as with zero_data: true.", near)
        if merges and -1 in map(int, state["dims"]):
            problem = f"the state '{name}' grows, so a batch would merge different lengths"
            yield Mismatch(problem, "Set max_batch_size to 1.", near)
        for initial in state.get("initial_state", []):
            sizes = zip(map(int, state["dims"]), map(int, initial["dims"]), strict=False)
            if any(declared == -1 and size != 1 for declared, size in sizes):
                problem = f"the growing axis of the state '{name}' starts at length 1, whatever initial_state says"
                yield Mismatch(problem, "Write 1 there, and have the model skip that first position.", near)
        if config.get("model_warmup"):
            yield Mismatch("a model with state cannot be warmed up", "Remove model_warmup.", ("model_warmup",))
        if merges and any(one["name"] == following for one in config["output"]):
            problem = f"'{following}' is both a state and an output, which fails in a merged batch"
            yield Mismatch(problem, "Remove it from the outputs.", ("output", following))


def with_state_as_tensors(config: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the config with its states and controls among the inputs and outputs, as a native back end binds them."""
    batcher, sides = config.get("sequence_batching", {}), {side: list(config[side]) for side in ("input", "output")}
    for control in batcher.get("control_input", []):
        kind = next(iter(control["control"]), {"data_type": "TYPE_INVALID"})
        types = [f"TYPE_{name.upper()}" for name in ("fp32", "int32", "bool") if kind.get(f"{name}_false_true")]
        sides["input"].append({"name": control["name"], "data_type": [*types, kind["data_type"]][0], "dims": [1]})
    for state in batcher.get("state", []):
        for side, tensors in sides.items():
            if all(tensor["name"] != state[f"{side}_name"] for tensor in tensors):
                tensors.append({"name": state[f"{side}_name"], "data_type": state["data_type"], "dims": state["dims"]})
    return {**config, **sides}


class States(Generic[Value]):
    def __init__(self, config: Mapping[str, Any]) -> None:
        batcher = config.get("sequence_batching", {})
        # The core pairs them in the order of their names, and not as the config does.
        inputs, outputs = (
            sorted(one[key] for one in batcher.get("state", [])) for key in ("input_name", "output_name")
        )
        self._pairs = dict(zip(inputs, outputs, strict=True))
        self._hidden = set(outputs) - {tensor["name"] for tensor in config["output"]}
        self._timeout = int(batcher.get("max_sequence_idle_microseconds", 0)) / 1e6
        self._live: dict[object, dict[str, Value]] = {}
        self._silent_since: dict[object, float] = {}

    def recall(self, request: Any) -> dict[str, Value]:
        """Returns the state that replaces the initial one in this request."""
        if not self._pairs:
            return {}
        sequence = request.correlation_id()
        if request.flags() & START:
            self._live.pop(sequence, None)
        self._silent_since.pop(sequence, None)
        return self._live.pop(sequence, {}) if request.flags() & END else self._live.get(sequence, {})

    def remember(self, request: Any, outputs: Mapping[str, Value]) -> dict[str, Value]:
        """Keeps the next state, and returns the outputs that go to the client."""
        if self._pairs and not request.flags() & END:
            self._live[request.correlation_id()] = {name: outputs[output] for name, output in self._pairs.items()}
            self._silent_since[request.correlation_id()] = time.monotonic()
            self._forget_abandoned()
        return {name: value for name, value in outputs.items() if name not in self._hidden}

    def _forget_abandoned(self) -> None:
        """The core drops a silent sequence and tells no back end. The margin is for requests that wait in its queue."""
        oldest = time.monotonic() - 2 * self._timeout - QUEUE_SECONDS
        while self._silent_since[sequence := next(iter(self._silent_since))] < oldest:
            del self._silent_since[sequence], self._live[sequence]
