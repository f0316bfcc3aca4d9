"""Writes a transcript's segments as SubRip or WebVTT."""

import html
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Segment:
    start: float
    end: float
    text: str


def as_srt(segments: Sequence[Segment]) -> str:
    cues = _cues(segments, decimal_mark=",")
    return "".join(f"{number}\n{times}\n{text}\n\n" for number, (times, text) in enumerate(cues, 1))


def as_vtt(segments: Sequence[Segment]) -> str:
    cues = _cues(segments, decimal_mark=".")
    return "WEBVTT\n\n" + "".join(f"{times}\n{html.escape(text, quote=False)}\n\n" for times, text in cues)


def _cues(segments: Sequence[Segment], decimal_mark: str) -> list[tuple[str, str]]:
    """A blank line would end a cue, and an arrow would begin one."""
    return [
        (f"{_time(one.start, decimal_mark)} --> {_time(one.end, decimal_mark)}", text.replace("-->", "->"))
        for one in segments
        if (text := " ".join(one.text.split()))
    ]


def _time(seconds: float, decimal_mark: str) -> str:
    minutes, milliseconds = divmod(round(seconds * 1000), 60_000)
    return f"{minutes // 60:02}:{minutes % 60:02}:{milliseconds // 1000:02}{decimal_mark}{milliseconds % 1000:03}"
