"""Computes the shapes of a TensorRT profile, and picks the case that warms it up."""

from collections.abc import Mapping

from triton_builder.core.axes import is_known, size_of
from triton_builder.core.cases import Case
from triton_builder.core.contract import Dim, Profile, corners
from triton_builder.verification.survey import Survey


def usual_case(survey: Survey, profile: Mapping[str, Dim]) -> Case:
    opt = corners(profile)[1]
    return next((case for case in survey.cases if case.sizes == opt), None) or survey.reference.case_at(opt)


def profile_shapes(survey: Survey, profile: Mapping[str, Dim], usual: Case) -> Profile:
    """Returns each input's min, opt and max shape.

    An axis that follows no dim is measured, since only running an encoder tells what its decoder will be given.
    """
    inside = [case for case in survey.cases if all(size in profile[dim].sizes for dim, size in case.sizes.items())]
    shapes = {}
    for tensor in survey.contract.inputs:
        axes = []
        for index, axis in enumerate(tensor.served_shape):
            if is_known(axis, profile):
                axes.append(tuple(size_of(axis, sizes) for sizes in corners(profile)))
            else:
                seen = [case.inputs[tensor.name].shape[index] for case in (usual, *inside)]
                axes.append((min(seen), seen[0], max(seen)))
        shapes[tensor.name] = [list(shape) for shape in zip(*axes, strict=True)]
    return shapes
