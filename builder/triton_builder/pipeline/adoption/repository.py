"""Drafts every model of a repository that can be rebuilt, and says why the others cannot."""

import logging
from pathlib import Path

from triton_builder.core.errors import BuilderError, InputError
from triton_builder.pipeline.adoption.ensembles import add_ensemble
from triton_builder.pipeline.adoption.models import add_model
from triton_builder.serving.hand_written.folder import CONFIG, ENSEMBLE, ModelFolder, is_model, read_folder
from triton_builder.sources.base import relative_to_spec
from triton_builder.sources.drafting.draft import Block, Draft, Noted
from triton_builder.sources.fetcher import Fetcher

log = logging.getLogger(__name__)

REBUILT = "model_repository"


def is_repository(path: Path) -> bool:
    return path.is_dir() and any(path.glob(f"*/{CONFIG}"))


def draft_repository(root: Path, spec_folder: Path, fetcher: Fetcher) -> Draft:
    if spec_folder.resolve().is_relative_to(root.resolve()):
        raise InputError(f"the spec would be written into {root}", "Name a place outside it with --output.")
    draft = Draft("", Block(), Block(), Block())
    left_out: dict[str, str] = {}
    folders: dict[str, ModelFolder] = {}
    for path in sorted(filter(is_model, root.iterdir())):
        try:
            folders[path.name] = read_folder(path)
        except InputError as error:
            left_out[path.name] = error.message
    for name, folder in sorted(folders.items(), key=lambda item: item[1].platform == ENSEMBLE):
        log.info("%s: reading it", name)
        try:
            if folder.platform == ENSEMBLE:
                add_ensemble(draft, folder)
            else:
                add_model(draft, folder, [other for other in folders if other != name], spec_folder, fetcher)
        except BuilderError as error:
            left_out[name] = error.message
    _drop_callers_of(left_out, draft)
    reasons = [f"Left out {name}: {reason}." for name, reason in left_out.items()]
    if not draft.models:
        raise InputError(
            "\n".join([f"nothing in {root} can be rebuilt", *reasons]), "triton-builder lint may say more."
        )
    place = relative_to_spec(spec_folder, str(root))
    draft.notes = [f"It reads the models' files in {place}, and writes nothing there.", *draft.notes, *reasons]
    is_taken = (spec_folder / REBUILT).resolve().is_relative_to(root.resolve())
    draft.repository = Noted(f"{REBUILT}_built" if is_taken else REBUILT, "where the rebuilt models go")
    return draft


def _drop_callers_of(left_out: dict[str, str], draft: Draft) -> None:
    """A spec must hold all that its Python models and ensembles call."""
    for section, key in ((draft.models, "calls"), (draft.ensembles, "steps")):
        for name, block in list(section.items()):
            if lacking := [other for other in block.get(key, ()) if other in left_out]:
                left_out[name] = f"it calls {lacking[0]}, which is left out"
                del section[name]
                _drop_callers_of(left_out, draft)
                return
