"""A checkpoint whose files are on this machine."""

import shutil
from pathlib import Path

from triton_builder.core.contract import Frozen


class Located(Frozen):
    origin: str  # which checkpoint it is, with no machine's path
    main: str  # the file to open first: the weights, their index, or a distributed checkpoint's metadata
    files: dict[str, Path]  # by their names in the checkpoint's folder
    sha256: str  # of the only file, or else of all the files' names and digests
    hub: dict[str, str] = {}  # the commit, by repository
    downloads: list[Path] = []  # those of the files that came from the Hub or S3

    @property
    def path(self) -> Path:
        return self.files[self.main]

    @property
    def is_onnx(self) -> bool:
        return self.main.endswith(".onnx")

    def gather(self, folder: Path, *, copy: bool = False) -> Path:
        """Put the files side by side under their own names, for a library that wants a folder."""
        for name, path in self.files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            if copy:
                shutil.copyfile(path, folder / name)
            else:
                (folder / name).symlink_to(path)
        return folder
