"""Connects to S3, or to a server that speaks its protocol, and turns its failures into this package's errors."""

import json
import urllib.parse
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import botocore.config
import botocore.session
import urllib3
from botocore import exceptions

from triton_builder.core.errors import InputError, MachineError
from triton_builder.core.s3_settings import S3

KEYS_IN_JSON = ("aws_access_key_id", "aws_secret_access_key", "aws_session_token", "endpoint_url", "region_name")
NETWORK_ERRORS = (
    exceptions.ConnectionError,
    exceptions.HTTPClientError,
    exceptions.IncompleteReadError,
    urllib3.exceptions.HTTPError,
)


class Unreachable(MachineError):
    """The server gave no answer, as opposed to a refusal."""


def connect(settings: S3, base: Path) -> Any:
    """Returns an S3 client. Whatever the settings leave open comes from AWS's usual variables and files."""
    session = botocore.session.Session(profile=settings.profile)
    options: dict[str, str] | None = None
    if settings.credentials:
        file = base / Path(settings.credentials).expanduser()
        if (options := _json_credentials(settings.credentials, file)) is None:
            session.set_config_variable("credentials_file", str(file))
            session.set_config_variable("profile", settings.profile or "default")  # so that it outranks the variables
    given = {"endpoint_url": settings.endpoint, "region_name": settings.region}
    config = botocore.config.Config(
        connect_timeout=5,
        retries={"mode": "standard", "total_max_attempts": 3},
        response_checksum_validation="when_required",  # a range has none, so the whole file is checked at the end
        signature_version=botocore.UNSIGNED if settings.anonymous else None,
    )
    try:
        return session.create_client(
            "s3", config=config, **(options or {}) | {key: value for key, value in given.items() if value}
        )
    except exceptions.ConfigParseError:
        raise InputError("a file of S3 credentials is neither JSON nor in AWS's INI format") from None
    except (exceptions.BotoCoreError, ValueError) as error:
        raise InputError(f"the S3 settings do not work: {error}") from error


def _json_credentials(written: str, file: Path) -> dict[str, str] | None:
    """Reads JSON credentials, or returns None for AWS's own format. No message quotes the file: it holds secrets."""
    try:
        content = file.read_bytes()
    except OSError as error:
        raise InputError(f"the S3 credentials {written}: {error.strerror}") from error
    if not content.lstrip(b"\xef\xbb\xbf \t\r\n").startswith(b"{"):
        return None
    try:
        fields = json.loads(content)
    except ValueError:
        raise InputError(f"the S3 credentials {written} are not valid JSON") from None
    if missing := [key for key in KEYS_IN_JSON[:2] if not fields.get(key)]:
        raise InputError(f"the S3 credentials {written} lack {' and '.join(missing)}")
    return {key: fields[key] for key in KEYS_IN_JSON if fields.get(key)}


def bucket_and_key(url: str) -> tuple[str, str]:
    """Splits an s3:// URL into bucket and key. The errors do not quote the URL, which may hold a secret."""
    bucket, _, key = url.removeprefix("s3:/").removeprefix("/").partition("/")
    if not bucket:
        raise InputError("an s3:// URL names no bucket", "Write s3://BUCKET/KEY.")
    if ":" in bucket or "@" in bucket:
        raise InputError(
            "an s3:// URL cannot hold credentials or an endpoint",
            "Write s3://BUCKET/KEY, and give the rest in the S3 settings or AWS's variables.",
        )
    return bucket, key


def status_of(error: Exception) -> int | None:
    return error.response["ResponseMetadata"]["HTTPStatusCode"] if isinstance(error, exceptions.ClientError) else None


@contextmanager
def reporting(client: Any, url: str) -> Iterator[None]:
    try:
        yield
    except NETWORK_ERRORS as error:
        host = urllib.parse.urlsplit(client.meta.endpoint_url).netloc.rpartition("@")[2]
        raise Unreachable(f"{host} gives no answer about {url} ({type(error).__name__})") from error
    except exceptions.ClientError as error:
        code, status = error.response.get("Error", {}).get("Code"), status_of(error) or 0
        if status >= 500:
            raise Unreachable(f"S3 fails on {url} (status {status})") from error
        if status == 412:
            raise MachineError(f"{url} was replaced during the download", "Try again.") from error
        raise InputError(
            f"S3 refuses {url}: {code if code != str(status) else f'status {status}'}",
            "Check the bucket, the endpoint, the region, and what the credentials may do there.",
        ) from error
    except exceptions.NoCredentialsError as error:
        raise MachineError(
            f"there are no credentials for {url}",
            "Set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or give s3.profile, s3.credentials or s3.anonymous.",
        ) from error
    except exceptions.BotoCoreError as error:
        raise InputError(f"{url}: {error}") from error
