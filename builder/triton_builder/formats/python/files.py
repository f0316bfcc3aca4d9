"""The files of a Python model's version folder."""

import shutil
from pathlib import Path

from triton_builder.core.errors import InputError
from triton_builder.spec.project import Project
from triton_builder.system.files import files_under


def files_of(project: Project, name: str) -> dict[str, Path]:
    """Returns the model's files, keyed by their path in the version folder."""
    written = str(project.spec.models[name].code)
    code = project.path(written)
    if not code.is_file() and not (code / "model.py").is_file():
        raise InputError(f"models.{name}.code: {written} is neither a file nor a folder with a model.py")
    if project.folder.is_relative_to(code.resolve()):
        raise InputError(f"models.{name}.code: {written} holds the whole project", "Name model.py, or its own folder.")
    files = own_files(code)
    for file, path in project.extra_files(name).items():
        if files.setdefault(file, path) != path:
            raise InputError(f"models.{name}.files: its code has a {file} already")
    return files


def own_files(code: Path) -> dict[str, Path]:
    if code.is_file():
        return {"model.py": code}
    return {file: path for file, path in files_under(code).items() if not _is_litter(file)}


def copy_files(project: Project, name: str, folder: Path) -> None:
    for file, path in files_of(project, name).items():
        (folder / file).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, folder / file)


def _is_litter(file: str) -> bool:
    """Returns whether to skip the file: bytecode, or a hidden file such as .env, which must not reach an image."""
    return any(part == "__pycache__" or part.startswith(".") for part in file.split("/"))
