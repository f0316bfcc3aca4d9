"""hf://ORG/NAME[@REVISION][/PATH], through Hugging Face's own cache, which other tools share."""

import logging
import re
import urllib.parse
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import huggingface_hub
from huggingface_hub import errors
from huggingface_hub.utils import disable_progress_bars, httpx

from triton_builder.cache.digests import Digests
from triton_builder.errors import InputError, MachineError
from triton_builder.files import files_under
from triton_builder.storage.store import Freshness, Store, names_in

log = logging.getLogger(__name__)

URL = re.compile(r"hf://([\w.-]+/[\w.-]+)(?:@(refs/(?:pr|convert)/\w+|[^/]+))?(?:/(.*))?")
SECONDS_TO_ANSWER = 10


def open_hub(url: str, digests: Digests, freshness: Freshness) -> tuple[Store, str]:
    if not (found := URL.fullmatch(url)):
        raise InputError(
            f"'{url}' is not a place on the Hub", "Write hf://ORG/NAME, then @REVISION and /PATH if needed."
        )
    revision = urllib.parse.unquote(found[2] or "main")
    return Hub(found[1], revision, digests, freshness), found[3] or ""


class Hub(Store):
    def __init__(self, repository: str, revision: str, digests: Digests, freshness: Freshness) -> None:
        self._repository, self._revision = repository, revision
        self._digests = digests
        self._freshness = "offline" if huggingface_hub.constants.HF_HUB_OFFLINE else freshness
        self._cached = Path(huggingface_hub.constants.HF_HUB_CACHE, "models--" + repository.replace("/", "--"))
        self._commit, self._files = self._look_up()

    def _look_up(self) -> tuple[str, list[str]]:
        reason = "the build is offline"
        if self._freshness != "offline":
            try:
                with self._reporting():
                    info = huggingface_hub.model_info(
                        self._repository, revision=self._revision, timeout=SECONDS_TO_ANSWER
                    )
                return str(info.sha), [file.rfilename for file in info.siblings or ()]
            except MachineError as error:
                if self._freshness == "refresh":
                    raise
                reason = error.message
        commit = self._downloaded_commit()
        if not (files := files_under(self._cached / "snapshots" / commit)):
            raise MachineError(f"{self._repository}@{self._revision} has not been downloaded, and {reason}")
        if self._freshness != "offline":
            log.warning("%s. Using %s as it was last downloaded.", reason, self._repository)
        self._freshness = "offline"
        return commit, list(files)

    def _downloaded_commit(self) -> str:
        reference = self._cached / "refs" / self._revision
        return reference.read_text().strip() if reference.is_file() else self._revision

    def names(self, folder: str) -> list[str]:
        return names_in(folder, self._files)

    def origin(self, path: str) -> str:
        return f"hf://{self._repository}@{self._commit}/{path}".rstrip("/")

    def commits(self) -> dict[str, str]:
        return {self._repository: self._commit}

    def fetch(self, path: str) -> Path | None:
        if path not in self._files:
            return None
        file = self._cached / "snapshots" / self._commit / path
        damaged = file.is_file() and not self._is_intact(file)
        if self._freshness == "offline":
            if damaged:
                raise MachineError(f"the downloaded {self.origin(path)} is damaged", "Build with the Hub in reach.")
            return file
        again = damaged or self._freshness == "refresh"
        if again or not file.is_file() or self._downloaded_commit() != self._commit:
            log.info("downloading %s from %s", path, self._repository)
            with self._reporting(), disable_progress_bars():
                # By the revision's name, which is what leaves a note of its commit for offline use.
                got = huggingface_hub.hf_hub_download(
                    self._repository, path, revision=self._revision, force_download=again
                )
            if Path(got) != file:
                raise MachineError(f"{self._repository}@{self._revision} changed during the download", "Try again.")
            if not self._is_intact(file):
                raise MachineError(f"{self.origin(path)} arrived damaged: its SHA-256 is not the Hub's", "Try again.")
        return file

    def _is_intact(self, file: Path) -> bool:
        """The Hub's cache names each large file after its SHA-256."""
        name = file.resolve().name
        return not re.fullmatch(r"[0-9a-f]{64}", name) or self._digests.file(file) == name

    @contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except errors.RevisionNotFoundError as error:
            raise InputError(f"{self._repository} has no revision '{self._revision}'") from error
        except errors.HFValidationError as error:
            raise InputError(f"'{self._repository}' is not a name on the Hub") from error
        except (httpx.HTTPError, errors.HfHubHTTPError, errors.LocalEntryNotFoundError) as error:
            status = getattr(getattr(error, "response", None), "status_code", None)
            if status in (401, 403, 404):
                raise InputError(
                    f"the Hub does not have {self._repository}, or will not hand it out (status {status})",
                    "Check the name. A private or gated model needs hf auth login, or HF_TOKEN.",
                ) from error
            raise MachineError(f"the Hub gives no answer ({status or type(error).__name__})") from error
