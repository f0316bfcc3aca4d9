"""The S3 connection settings of a source, a cache or a destination."""

from collections.abc import Mapping
from typing import Annotated

import pydantic
from pydantic import Field

from triton_builder.core.errors import InputError, suggest
from triton_builder.core.fields import Line, Location, Section, matching


class S3(Section):
    """How to reach an s3:// checkpoint. What is left out comes from AWS's usual variables and files."""

    endpoint: Annotated[str, matching(r"https?://\S+", "an http:// or https:// URL")] | None = Field(
        None, description="The server, if it is not AWS."
    )
    region: Line | None = None
    profile: Line | None = Field(None, description="A profile of AWS's config and credentials files.")
    credentials: Location | None = Field(None, description="A credentials file: AWS's INI format, or JSON.")
    anonymous: bool = Field(False, description="Send no credentials, for a public bucket.")
    verify_etag: bool = Field(True, description="Compare a download with its ETag, where that is an MD5 digest.")


def s3_settings(fields: Mapping[str, object] | None) -> S3:
    try:
        return S3.model_validate(fields or {})
    except pydantic.ValidationError as error:
        detail = error.errors()[0]
        key = str(detail["loc"][0])
        problem = detail["msg"] if key in S3.model_fields else f"unknown key; {suggest(key, S3.model_fields)}"
        raise InputError(f"s3.{key}: {problem}") from None
