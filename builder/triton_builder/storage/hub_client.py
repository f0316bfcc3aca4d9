"""Hugging Face's own client, with its failures in our words."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import huggingface_hub
from huggingface_hub import errors
from huggingface_hub.utils import disable_progress_bars, httpx

from triton_builder.errors import InputError, MachineError


def look_up(endpoint: str, repository: str, revision: str, timeout: float) -> tuple[str, list[str]]:
    """The commit, and its files."""
    with _reporting(repository, revision):
        info = huggingface_hub.HfApi(endpoint).model_info(repository, revision=revision, timeout=timeout)
    return str(info.sha), [file.rfilename for file in info.siblings or ()]


def download(endpoint: str, repository: str, revision: str, path: str, cache: Path, *, again: bool) -> Path:
    options = {"revision": revision, "endpoint": endpoint, "cache_dir": cache, "force_download": again}
    with _reporting(repository, revision), disable_progress_bars():
        return Path(huggingface_hub.hf_hub_download(repository, path, **options))


@contextmanager
def _reporting(repository: str, revision: str) -> Iterator[None]:
    try:
        yield
    except errors.RevisionNotFoundError as error:
        raise InputError(f"{repository} has no revision '{revision}'") from error
    except errors.HFValidationError as error:
        raise InputError(f"'{repository}' is not a name on the Hub") from error
    except (httpx.HTTPError, errors.HfHubHTTPError, errors.LocalEntryNotFoundError) as error:
        status = getattr(getattr(error, "response", None), "status_code", None)
        if status in (401, 403, 404):
            raise InputError(
                f"the Hub does not have {repository}, or will not hand it out (status {status})",
                "Check the name. A private or gated model needs hf auth login, or HF_TOKEN.",
            ) from error
        raise MachineError(f"the Hub gives no answer ({status or type(error).__name__})") from error
