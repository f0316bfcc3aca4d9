"""Wraps huggingface_hub's public calls, and turns their failures into this package's errors."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import huggingface_hub
from huggingface_hub import errors
from huggingface_hub.utils import disable_progress_bars, httpx

from triton_builder.core.errors import InputError, MachineError
from triton_builder.system.files import files_under

SECONDS_TO_ANSWER = 10


class HubClient:
    def __init__(self, repository: str, kind: str = "model") -> None:
        self._repository = repository
        # The library reads these variables only when it is imported, and a program may set them later.
        self._api = huggingface_hub.HfApi(os.environ.get("HF_ENDPOINT", "").rstrip("/") or None)
        self._kind, self._where = kind, {"repo_type": kind, "cache_dir": _cache_folder()}

    @property
    def is_offline(self) -> bool:
        is_set = os.environ.get("HF_HUB_OFFLINE", "").upper() in ("1", "ON", "YES", "TRUE")
        return is_set or bool(huggingface_hub.is_offline_mode())

    def look_up(self, revision: str) -> tuple[str, list[str]]:
        """Returns the revision's commit and the names of its files."""
        with self._reporting(revision):
            info = self._api.repo_info(
                self._repository, revision=revision, repo_type=self._kind, timeout=SECONDS_TO_ANSWER
            )
        return str(info.sha), [file.rfilename for file in info.siblings or ()]

    def etag(self, commit: str, path: str) -> str:
        url = huggingface_hub.hf_hub_url(self._repository, path, revision=commit, endpoint=self._api.endpoint)
        with self._reporting(commit):
            return str(self._api.get_hf_file_metadata(url=url, timeout=SECONDS_TO_ANSWER).etag)

    def download(self, commit: str, path: str, *, again: bool) -> Path:
        with self._reporting(commit), disable_progress_bars():
            return Path(
                self._api.hf_hub_download(self._repository, path, revision=commit, force_download=again, **self._where)
            )

    def remember(self, revision: str) -> None:
        """Records the revision's commit in huggingface_hub's cache, for use offline."""
        with self._reporting(revision):
            self._api.resolve_revision(self._repository, revision=revision, **self._where)

    def downloaded_commit(self, revision: str) -> str | None:
        with self._reporting(revision):
            try:
                found = self._api.resolve_revision(
                    self._repository, revision=revision, local_files_only=True, **self._where
                )
            except errors.RevisionResolutionError:
                return None
        return str(found.resolved).strip()

    def downloaded_files(self, commit: str) -> list[str]:
        try:
            # With every file ignored, a download of only some of them counts as complete.
            folder = self._api.snapshot_download(
                self._repository, revision=commit, local_files_only=True, ignore_patterns="*", **self._where
            )
        except errors.LocalEntryNotFoundError:
            return []
        return list(files_under(Path(folder)))

    def downloaded_file(self, commit: str, path: str) -> Path | None:
        found = huggingface_hub.try_to_load_from_cache(self._repository, path, revision=commit, **self._where)
        return Path(found) if isinstance(found, str) else None

    @contextmanager
    def _reporting(self, revision: str) -> Iterator[None]:
        try:
            yield
        except errors.RevisionNotFoundError as error:
            raise InputError(f"{self._repository} has no revision '{revision}'") from error
        except errors.HFValidationError as error:
            raise InputError(f"'{self._repository}' is not a name on the Hub") from error
        except (
            httpx.HTTPError,
            errors.HfHubHTTPError,
            errors.LocalEntryNotFoundError,
            errors.OfflineModeIsEnabled,
            errors.RevisionResolutionError,
        ) as error:
            status = getattr(getattr(error, "response", None), "status_code", None)
            if status in (401, 403, 404):
                raise InputError(
                    f"the Hub does not have {self._repository}, or will not hand it out (status {status})",
                    "Check the name. A private or gated model needs hf auth login, or HF_TOKEN.",
                ) from error
            raise MachineError(f"the Hub gives no answer ({status or type(error).__name__})") from error
        except RuntimeError as error:  # how the native Xet client fails
            raise MachineError(
                f"a download from {self._repository} failed: {error}",
                "Try again. Where only huggingface.co can be reached, set HF_HUB_DISABLE_XET=1.",
            ) from error


def _cache_folder() -> str | None:
    folder = os.environ.get("HF_HUB_CACHE")
    return os.path.abspath(os.path.expandvars(os.path.expanduser(folder))) if folder else None
