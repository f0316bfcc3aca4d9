"""The models that a command can talk to: those with a manifest, and else those of a folder's or a server's configs."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path

from triton_builder.core.arguments import PathLike
from triton_builder.core.cases import Case
from triton_builder.core.errors import InputError, suggest
from triton_builder.core.manifest import HISTORY, Manifest, called_by_clients, gatherer_of
from triton_builder.serving.client import Client
from triton_builder.serving.hand_written.described import described
from triton_builder.serving.hand_written.folder import (
    CONFIG,
    PYTHON,
    is_model,
    models_named_in,
    platform_of,
    read_folder,
)
from triton_builder.serving.hand_written.guessing import SAFE_IDS, guessed_inputs, usual_sizes
from triton_builder.serving.replay import recorded_cases
from triton_builder.serving.repository.publish import Repository
from triton_builder.serving.repository.safeguards import whole_models, with_needs
from triton_builder.system.cache.store import Cache, cache_folder

GUESSED_CASES = 4


@dataclass(frozen=True)
class Catalog:
    root: Path | None  # None if all is known from a server
    manifests: dict[str, Manifest]
    unusable: dict[str, InputError] = field(default_factory=dict)  # the models whose configs do not tell enough

    def chosen(self, names: Sequence[str] = ()) -> list[Manifest]:
        """Returns these models, or all that clients call."""
        known = called_by_clients(self.manifests)
        for name in names:
            if name in self.unusable:
                raise self.unusable[name]
            if name not in known:
                raise InputError(
                    f"{'the repository' if self.root else 'the server'} has no model '{name}'; {suggest(name, known)}"
                )
        return [known[name] for name in dict.fromkeys(names or known)]

    def with_needs(self, chosen: Sequence[Manifest]) -> dict[str, Manifest]:
        return with_needs(self.manifests, [manifest.name for manifest in chosen])

    def cases(self, manifest: Manifest) -> list[Case]:
        """Returns the recorded cases, or else guessed requests with no answers."""
        if self.root and not manifest.hand_written:
            return recorded_cases(self.root / manifest.name, manifest)
        return guessed_cases(manifest)

    @property
    def notes(self) -> list[str]:
        return [f"Left out: {error.message}." for error in self.unusable.values()]


def guessed_cases(manifest: Manifest, ids: int = SAFE_IDS) -> list[Case]:
    contract = manifest.contract.for_clients
    sizes = usual_sizes(contract)
    return [Case(sizes, guessed_inputs(contract, sizes, draw, ids), {}) for draw in range(GUESSED_CASES)]


def open_catalog(
    repository: PathLike | None,
    connect: Callable[[], AbstractContextManager[Client]] | None,
    wanted: Sequence[str] = (),
) -> Catalog:
    """In a repository that this tool has built, other models count only if they are `wanted`."""
    if repository is None:
        if connect is None:
            raise InputError("there is nothing to talk to", "Name a repository, or a running Triton with --url.")
        with connect() as client:
            return catalog_of_server(client)
    published = Repository(Path(repository))
    published.open()
    has_manifests = bool(published.manifests())
    has_configs = any((folder / CONFIG).exists() for folder in published.folders())
    if not has_manifests and has_configs and not (published.root / HISTORY).exists():
        return catalog_of_folder(published.root, {})
    built = whole_models(published, Cache(cache_folder()).digests)
    return catalog_of_folder(published.root, built) if set(wanted) - built.keys() else Catalog(published.root, built)


def catalog_of_folder(root: Path, built: dict[str, Manifest]) -> Catalog:
    catalog = Catalog(root, dict(built))
    names = [path.name for path in Repository(root).folders() if is_model(path)]
    for name in [name for name in names if name not in built]:
        try:
            folder = read_folder(root / name)
            if not folder.served_versions:
                raise InputError(
                    f"{name} has no version folder to serve", "triton-builder lint shows all that is wrong."
                )
            version = folder.served_versions[-1]
            others = [other for other in names if other != name]
            calls = models_named_in(root / name / str(version), others) if folder.platform == PYTHON else []
            catalog.manifests[name] = described(name, folder.config, folder.platform, version, calls)
        except InputError as error:
            catalog.unusable[name] = error
    return _with_any(catalog)


def catalog_of_server(client: Client) -> Catalog:
    catalog = Catalog(None, {})
    for name in client.ready_models():
        config = client.config(name)
        try:
            catalog.manifests[name] = described(name, config, platform_of(config), client.newest_version(name) or 1)
        except InputError as error:
            catalog.unusable[name] = error
    for task in [name for name, manifest in catalog.manifests.items() if manifest.task]:
        catalog.manifests.pop(gatherer_of(task), None)  # only its task can call it
    return _with_any(catalog)


def _with_any(catalog: Catalog) -> Catalog:
    if not catalog.manifests:
        raise next(iter(catalog.unusable.values()), InputError("it has no model that is ready"))
    return catalog
