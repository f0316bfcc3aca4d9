"""What a spec needs of the machine and of the server, as far as that is known before anything is exported."""

import importlib.util
from collections.abc import Iterable

from triton_builder.core.errors import MachineError
from triton_builder.formats import export_format
from triton_builder.serving.launchers.base import Needs
from triton_builder.sources.huggingface import HuggingFace
from triton_builder.sources.kinds import SOURCES
from triton_builder.spec.project import Project
from triton_builder.spec.task_kinds import SENTENCE_TRANSFORMERS
from triton_builder.system.requirements import require_installed
from triton_builder.tasks.packages import reference_packages, server_packages

PEFT = "peft>=0.15"


def packages_to_build(project: Project, name: str) -> list[str]:
    """Returns what pip must have installed to export and check a model, beyond this package's own dependencies."""
    packages: list[str] = []
    for source in project.sources(name):
        settings = project.spec.sources[source]
        packages += SOURCES[settings.kind].requirements
        if settings.huggingface and settings.args.get("sentence_transformers"):
            packages.append(SENTENCE_TRANSFORMERS)
        if settings.adapter:
            packages.append(PEFT)
    if task := name if name in project.spec.tasks else project.task_read_by(name):
        packages += [*HuggingFace.requirements, *server_packages(project, task), *reference_packages(project, task)]
    for model in project.involved(name):
        packages += project.spec.models[model].requirements
    return list(dict.fromkeys(packages))


def require_can_build(project: Project, names: Iterable[str], *, on_gpu: bool) -> None:
    """Raises MachineError if this machine lacks a package or a program, so that no export is wasted."""
    packages = {name: packages_to_build(project, name) for name in names}
    require_installed(packages)
    for name in packages:
        form = export_format(project, name)
        if form is None:
            continue
        for library in form.libraries(on_gpu=on_gpu):
            if importlib.util.find_spec(library.module) is None:
                raise MachineError(f"{name} needs {library.module}, which is not installed", library.fix)
        form.require_programs()


def needs_on_server(project: Project, name: str, *, on_gpu: bool) -> Needs:
    section = project.section(name)
    instances = getattr(section, "instances", None)
    is_pinned = instances is not None and instances.device == "gpu"
    if name in project.spec.tasks:
        return Needs(gpu=is_pinned, python=True, requirements=server_packages(project, name))
    if name in project.spec.ensembles:
        return Needs(gpu=False, python=False)  # its steps speak for it
    model, form = project.spec.models[name], export_format(project, name)
    is_tied = form is not None and form.needs_gpu(model, on_gpu=on_gpu)
    return Needs(gpu=is_pinned or is_tied, python=model.has_own_code, requirements=model.requirements)
