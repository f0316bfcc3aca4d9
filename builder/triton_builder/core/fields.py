"""The base class and the string types of settings that users write."""

import re
from typing import Annotated

from pydantic import AfterValidator, BaseModel, ConfigDict


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)


def matching(pattern: str, expected: str) -> AfterValidator:
    def check(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise ValueError(f"expected {expected}, got {text!r}")
        return text

    return AfterValidator(check)


def _path(written: str) -> str:
    """Validates a path and converts Windows backslashes to slashes. A URL keeps its backslashes."""
    if re.search(r"[\0-\x1f]", written):
        raise ValueError(f"{written!r} holds a control character, as a backslash in double quotes makes; write /")
    if re.match(r"[A-Za-z]:[\\/](?!/)", written):
        raise ValueError(f"'{written}' is on a Windows drive; write it relative to the spec, or as /mnt/c/... in WSL")
    return written if "://" in written else written.replace("\\", "/")


Line = Annotated[str, matching(r"[^\0\r\n]+", "one line of text")]
Location = Annotated[str, AfterValidator(_path), matching(r".+", "a path")]
