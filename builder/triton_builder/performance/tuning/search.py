"""Searches by coordinate descent: each group of settings in turn, the most influential first, from the best so far."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from triton_builder.core.contract import BATCH, Dim
from triton_builder.formats import EXPORT_FORMATS
from triton_builder.performance.measurement.results import Percentile
from triton_builder.performance.tuning.results import Candidate, Settings, Tuned
from triton_builder.performance.tuning.trial import Trials
from triton_builder.serving.repository.config import GPU_CALL_COST
from triton_builder.spec.schema import AUTO, STEP, Model
from triton_builder.system.hardware import cores
from triton_builder.tasks.runtime.single_pass import WORK_PER_CALL_COST

WORTHWHILE = 1.03  # a smaller gain is noise, and no reason to change a spec
INSTANCE_COUNTS = (1, 2, 4, 8)
MOST_GPU_INSTANCES = 4
QUEUE_DELAYS_US = (1000, 5000)
BUDGET_FACTORS = (2, 4)


@dataclass(frozen=True)
class Space:
    model: Model
    on_gpu: bool
    from_onnx: bool
    concurrency: int
    formats: Sequence[str]
    precisions: Sequence[str]
    is_program: bool = False
    is_behind_task: bool = False  # a task calls it, and merges the requests itself
    sends_opt_shape: bool = True  # every dim but the batch is at its opt in the requests that the model gets
    dims: Mapping[str, Dim] = field(default_factory=dict)

    def allows(self, form: str, precision: str) -> bool:
        is_asked = form in (self.formats or [form]) and precision in (self.precisions or [precision])
        return is_asked or self.model.has_own_code

    def variants(self) -> Iterator[Settings]:
        if self.model.has_own_code:
            return
        for name, form in EXPORT_FORMATS.items():
            asked_for = name in (self.model.format, *self.formats)
            for precision in form.tuned_precisions(on_gpu=self.on_gpu, asked_for=asked_for):
                is_possible = not self.from_onnx or (form.takes_onnx and precision != "bf16")
                # Ranges that come from noise would say nothing of real requests.
                is_sound = self.model.calibration or not (form.builds_plans and precision in ("int8", "fp8"))
                finds_fp32_layers = precision != "fp32" and not self.is_program and not self.model.keep_fp32
                if is_possible and is_sound and self.allows(name, precision):
                    kept = {"keep_fp32": AUTO} if finds_fp32_layers else {}
                    yield {"format": name, "precision": precision, **kept}

    def parallelism(self, settings: Settings) -> Iterator[Settings]:
        form = EXPORT_FORMATS.get(settings.get("format", self.model.format))
        splits_cores = not self.on_gpu and form is not None and form.has_threads
        most = min(self.concurrency, MOST_GPU_INSTANCES if self.on_gpu else cores())
        for count in INSTANCE_COUNTS:
            if count <= most:
                yield {"instances": {"count": count}} | ({"threads": cores() // count} if splits_cores else {})

    def batching(self, largest: int, settings: Settings) -> Iterator[Settings]:
        """Yields batching settings that vary the preferred size.

        Lowering the maximum size instead would reject requests that clients send today.
        """
        if self.is_behind_task or largest < 2 or self.concurrency < 2:
            return
        per_instance = self.concurrency // settings.get("instances", {}).get("count", self.model.instances.count)
        for size in sorted(
            {min(size, largest) for size in (per_instance, per_instance // 2) if size > 1}, reverse=True
        ):
            for delay in QUEUE_DELAYS_US:
                yield {"batching": {"dynamic": True, "preferred_sizes": [size], "max_queue_delay_us": delay}}
        yield {"batching": {"dynamic": True, "preferred_sizes": [], "max_queue_delay_us": 0}}
        yield {"batching": {"dynamic": False}}

    def budgets(self) -> Iterator[Settings]:
        """Yields larger budgets of tokens, with which a task fills more of its batch. A CPU gains nothing from that."""
        if not (self.is_behind_task and self.on_gpu):
            return
        is_decoder = self.model.method == STEP
        positions_dim = self.model.batch_first_shape("past")[2] if is_decoder else None
        for name, dim in self.dims.items():
            if not dim.budget or (is_decoder and name != positions_dim):
                continue
            largest = self.dims[BATCH].max * dim.max
            if not is_decoder:
                largest = min(largest, WORK_PER_CALL_COST * GPU_CALL_COST * dim.opt)  # the task's own limit
            for budget in sorted({min(factor * dim.budget, largest) for factor in BUDGET_FACTORS}):
                if budget > dim.budget:
                    yield {"dims": {name: {"budget": budget}}}

    def of_format(self, largest: int, settings: Settings) -> Iterator[Settings]:
        if form := EXPORT_FORMATS.get(settings.get("format", self.model.format)):
            yield from form.tuned_settings(on_gpu=self.on_gpu, batches=largest > 0, at_opt=self.sends_opt_shape)


def search(space: Space, trials: Trials, deadline: float) -> Tuned:
    """Searches for a model's best settings. Only the unchanged spec may start after the deadline."""
    own = space.model.model_dump()
    tried = [trials.run({})]
    # The spec is measured for comparison even where --formats or --precisions rule it out.
    nothing = Candidate(settings={}, outcome="refused")
    best = tried[0] if space.allows(space.model.format, space.model.precision) else nothing
    stages: list[Callable[[Settings], Iterator[Settings]]] = [
        lambda _: space.variants(),
        space.parallelism,
        lambda settings: space.batching(trials.largest_batch, settings),
        lambda _: space.budgets(),
        lambda settings: space.of_format(trials.largest_batch, settings),
    ]
    is_late = interrupted = False
    try:
        for stage in stages:
            for changes in stage(start := best.settings):
                settings = _differing(start | changes, own)
                if any(settings == candidate.settings for candidate in tried):
                    continue
                is_late = time.monotonic() >= deadline
                if not is_late:
                    tried.append(trials.run(settings))
                    best = tried[-1] if _beats(tried[-1], best, trials.percentile) else best
            if best is nothing:
                break
    except KeyboardInterrupt:  # what was measured is kept
        interrupted = True
    winner = tried.index(best) if best.outcome == "measured" else None
    return Tuned(
        model=trials.name,
        candidates=tried,
        winner=winner,
        finished=not (is_late or interrupted),
        interrupted=interrupted,
    )


def _differing(settings: Settings, own: Settings) -> Settings:
    inner = {
        key: _differing(value, own.get(key) or {}) if isinstance(value, dict) else value
        for key, value in settings.items()
    }
    return {key: value for key, value in inner.items() if value not in ({}, own.get(key))}


def _beats(new: Candidate, best: Candidate, percentile: Percentile) -> bool:
    """Whether `new` is better than `best`. Until a candidate meets the budget, lower latency wins."""
    if new.result is None or best.result is None:
        return new.result is not None
    if new.outcome != best.outcome:
        return new.outcome == "measured"
    if new.outcome == "over budget":
        return new.result.latency(percentile) < best.result.latency(percentile)
    return new.throughput > best.throughput * WORTHWHILE
