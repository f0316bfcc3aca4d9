"""PyTorch's operator samples through each route: exported on their own values, then run on edge values.

An export or a run that fails is no fault, since the build then tries another route. A silent difference is.
"""

import functools
import gc
from unittest import mock

import pytest

from sweep import routes
from sweep.comparison import difference
from sweep.exceptions import UNINITIALISED, in_domain, known_cause
from sweep.samples import POOLS, samples_of

pytestmark = [pytest.mark.operators, pytest.mark.filterwarnings("ignore")]

# By route: its exporter, the samples for each operator and dtype, and how many of those share an export.
ROUTES = {
    "torchscript": (routes.torchscript, 6, 6),
    "trace": (routes.onnx_trace, 24, 1),
    "dynamo": (routes.onnx_dynamo, 6, 6),
    "aoti": (routes.aoti, 1, 48),
}


def pytest_generate_tests(metafunc):
    """Importing the samples takes seconds and changes PyTorch's settings, so only a run of this suite does it."""
    cases = {}
    if metafunc.config.option.markexpr == "operators":
        from torch.testing._internal.common_methods_invocations import op_db

        pairs = [
            (operator, dtype)
            for operator in op_db
            for dtype in POOLS
            if operator.name not in UNINITIALISED and dtype in operator.supported_dtypes("cpu")
        ]
        for route, (_, limit, together) in ROUTES.items():
            step = max(together // limit, 1)
            for start in range(0, len(pairs), step):
                operator, dtype = pairs[start]
                cases[f"{route}:{operator.full_name}:{str(dtype)[6:]}"] = route, pairs[start : start + step]
    metafunc.parametrize(("route", "pairs"), cases.values(), ids=cases)


@pytest.fixture(scope="module", autouse=True)
def _exportable():
    """Some samples seed the generator, which cannot be exported. And dynamo lists its operators for each export."""
    from torch._export import utils
    from torch.onnx._internal.exporter._registration import ONNXRegistry
    from torch.testing._internal import common_methods_invocations as definitions

    with (
        mock.patch.object(definitions, "wrapper_set_seed", lambda call, *args, **kwargs: call(*args, **kwargs)),
        mock.patch.object(ONNXRegistry, "from_torchlib", staticmethod(functools.cache(ONNXRegistry.from_torchlib))),
        mock.patch.object(utils, "_materialize_cpp_cia_ops", functools.cache(utils._materialize_cpp_cia_ops)),
    ):
        gc.freeze()  # or each collection walks over all the samples' definitions
        yield
        gc.unfreeze()


def exports(export, group):
    """Yields groups of samples with their runner. A group that fails is halved, unless it is one operator's."""
    if run := try_export(export, group):
        yield group, run
    elif len({sample.name for sample in group}) > 1:
        yield from exports(export, group[: len(group) // 2])
        yield from exports(export, group[len(group) // 2 :])
    elif len(group) > 1:
        failures = 0
        for sample in group:
            if run := try_export(export, [sample]):
                yield [sample], run
            elif (failures := failures + 1) == 2:
                return


def try_export(export, group):
    try:
        run = export(group)
        run([tensor for sample in group for tensor in sample.tensors])
    except Exception:
        return None
    return run


def differences(run, group, sample):
    """Runs a shared graph on one sample's edge values, while the others keep their own."""
    start = sum(one.outputs for one in group[: group.index(sample)])
    for drawn in sample.draws():
        tensors = in_domain(sample, drawn)
        want = sample.answer(tensors)
        if want is None or not (sample.is_elementwise or all(one.isfinite().all() for one in want)):
            continue
        try:
            got = run([tensor for one in group for tensor in (tensors if one is sample else one.tensors)])
        except Exception:
            continue
        if found := difference(sample, tensors, got[start : start + sample.outputs], want):
            values = [[float(f"{value:.3g}") for value in tensor.unique()[:8].tolist()] for tensor in tensors]
            yield tensors, f"{sample} gives {found} for {values}"


def test_an_export_gives_pytorchs_answers_on_edge_values(route, pairs, record_property):
    export, limit, together = ROUTES[route]
    samples = [sample for operator, dtype in pairs for sample in samples_of(operator, dtype, limit)]
    if route == "aoti":
        samples = list(filter(routes.is_captured, samples))
    checked, faults, causes = [], {}, set()
    for start in range(0, len(samples), together):
        for group, run in exports(export, samples[start : start + together]):
            checked += group
            for sample in group:
                for tensors, found in differences(run, group, sample):
                    if cause := known_cause(route, sample, tensors):
                        causes.add(cause)
                    else:
                        faults.setdefault(sample, found)
    record_property("samples", len(checked))
    record_property("operators", " ".join({sample.name for sample in checked}))
    if not checked:
        pytest.skip("no sample exports")
    if faults:
        pytest.fail("\n".join(faults.values()), pytrace=False)
    if causes:
        pytest.xfail("; ".join(sorted(causes)))
