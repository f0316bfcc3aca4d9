"""Reads a model's folder as Triton does."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from google.protobuf import text_format
from tritonclient.grpc import model_config_pb2 as pb

from triton_builder.core.errors import InputError

CONFIG = "config.pbtxt"
ONNX, TORCHSCRIPT, AOTI, PLAN = "onnxruntime_onnx", "pytorch_libtorch", "torch_aoti", "tensorrt_plan"
PYTHON, ENSEMBLE = "python", "ensemble"
# By platform, in the order in which Triton looks for the files of a model whose config names none.
FILES = {PLAN: "model.plan", ONNX: "model.onnx", TORCHSCRIPT: "model.pt", AOTI: "model.pt2", PYTHON: "model.py"}
BACKENDS = {PLAN: "tensorrt", ONNX: "onnxruntime", TORCHSCRIPT: "pytorch", AOTI: "pytorch", PYTHON: "python"}


class UnreadableConfig(InputError):
    def __init__(self, place: str, problem: str, line: int | None) -> None:
        super().__init__(f"{place} does not parse: {problem}", "triton-builder lint shows all that is wrong.")
        self.problem = problem
        self.line = line


@dataclass(frozen=True)
class ModelFolder:
    path: Path
    config: pb.ModelConfig
    text: str  # of the config; empty if there is none

    @property
    def name(self) -> str:
        return self.path.name

    @property
    def versions(self) -> list[int]:
        return version_numbers(entry.name for entry in self.path.iterdir() if entry.is_dir())

    @property
    def served_versions(self) -> list[int]:
        return served_among(self.versions, self.config)

    @property
    def platform(self) -> str:
        """Where the config names none, the first version's files decide."""
        present = (
            kind for kind, file in FILES.items() for one in self.versions[:1] if (self.path / str(one) / file).exists()
        )
        return platform_of(self.config) or next(present, "")

    @property
    def labels(self) -> dict[str, list[str]]:
        """By output."""
        files = {output.name: self.path / output.label_filename for output in self.config.output}
        texts = {name: file.read_text("utf-8-sig", errors="replace") for name, file in files.items() if file.is_file()}
        return {name: [line.strip() for line in text.rstrip().splitlines()] for name, text in texts.items()}

    def model_file(self, version: int) -> Path:
        return self.path / str(version) / (self.config.default_model_filename or FILES[self.platform])

    def line_of(self, *words: str) -> int | None:
        """Returns the line of the last of these words, each of which is looked for after the one before."""
        code = re.sub(r"(?m)^\s*#.*$", lambda comment: re.sub(r"[^\n]", " ", comment[0]), self.text)
        place = None
        for word in words:
            if found := re.compile(rf"(?<![\w.]){re.escape(word)}(?![\w.])").search(code, place or 0):
                place = found.start()
        return None if place is None else code.count("\n", 0, place) + 1


def is_model(path: Path) -> bool:
    """Triton can make up the config of a model that has only its file."""
    return (path / CONFIG).exists() or any(path.glob("[0-9]*/model.*"))


def read_folder(path: Path) -> ModelFolder:
    file = path / CONFIG
    text = file.read_text("utf-8-sig", errors="replace") if file.is_file() else ""
    return ModelFolder(path, parse_config(text, str(file)), text)


def parse_config(text: str, place: str) -> pb.ModelConfig:
    try:
        return text_format.Parse(text, pb.ModelConfig())
    except text_format.ParseError as error:
        raise UnreadableConfig(place, re.sub(r"^\d+:\d+ : ", "", str(error))[:300], error.GetLine()) from error


def platform_of(config: pb.ModelConfig) -> str:
    """Returns the platform that a config names or implies. For a back end that is not known here, that is its name."""
    if config.platform == ENSEMBLE:
        return ENSEMBLE
    if config.runtime.endswith(".py"):  # a back end in Python, whose files are its own affair
        return f"{config.backend} in Python"
    by_backend = [kind for kind, backend in BACKENDS.items() if backend == config.backend]
    if by_backend:
        return str(config.platform if config.platform in by_backend else by_backend[0])
    by_file = (kind for kind, file in FILES.items() if file == config.default_model_filename)
    return str(config.backend or config.platform or next(by_file, ""))


def version_numbers(folders: Iterable[str]) -> list[int]:
    return sorted(int(name) for name in folders if re.fullmatch(r"[1-9]\d*|0", name, re.ASCII))


def served_among(versions: list[int], config: pb.ModelConfig) -> list[int]:
    policy = config.version_policy
    if policy.HasField("specific"):
        return [version for version in versions if version in policy.specific.versions]
    return versions if policy.HasField("all") else versions[-(policy.latest.num_versions or 1) :]


def data_type(tensor: pb.ModelInput) -> str:
    return str(pb.DataType.Name(tensor.data_type))


def models_named_in(code: Path, names: Iterable[str]) -> list[str]:
    """Returns the models that a Python model probably calls, since its code has their names in quotes."""
    text = "".join(file.read_text(errors="replace") for file in sorted(code.rglob("*.py")))
    return [name for name in names if "InferenceRequest" in text and (f'"{name}"' in text or f"'{name}'" in text)]
