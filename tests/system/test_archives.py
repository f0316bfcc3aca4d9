"""The archives that are sent to a container engine."""

import io
import tarfile

from triton_builder.system.containers.archives import archived


def test_nothing_follows_the_end_marker():
    """Podman would not read it, and may then report a broken pipe."""
    with archived({"m/config.pbtxt": b"name"}) as file:
        sent = file.read()
    folder, header, content, end_marker = 512, 512, 512, 1024
    assert len(sent) == folder + header + content + end_marker
    assert sent.endswith(bytes(end_marker))
    with tarfile.open(fileobj=io.BytesIO(sent)) as archive:
        assert archive.extractfile("m/config.pbtxt").read() == b"name"
