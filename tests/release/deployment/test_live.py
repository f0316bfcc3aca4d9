"""A real Triton polls the destination, and clients keep asking, while models are added, replaced and rolled back."""

import collections
import itertools
import re
import threading
import time
from contextlib import closing, contextmanager

import numpy as np
import pytest
import torch

import triton_builder
from helpers import wait_for
from triton_builder.serving.client import Endpoint, GrpcClient, RequestFailed
from triton_builder.serving.launchers import embedded
from triton_builder.serving.launchers.embedded import Embedded
from triton_builder.system.storage.urls import open_remote

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("embedded")]

SIGNAL, GAIN = torch.linspace(-1, 1, 48).reshape(1, 3, 16), torch.ones(1)
QUESTIONS = {
    "alone": ({"signal": SIGNAL.numpy()}, "latent", lambda module: module.encoder(SIGNAL)),
    "both": (
        {"signal": SIGNAL.numpy(), "gain": GAIN[:, None].numpy()},
        "decoder_signal",
        lambda module: module.decode(module.encoder(SIGNAL), GAIN)["signal"],
    ),
}


def slowed(write):
    def slowly(*arguments):
        write(*arguments)
        time.sleep(0.25)

    return slowly


@pytest.fixture(params=["s3", "folder"])
def place(request, tmp_path, monkeypatch):
    """As deploy names it. Writes are slowed down, so that Triton polls in between."""
    url = as_triton_names_it = str(tmp_path / "served")
    if request.param == "s3":
        bucket = request.getfixturevalue("bucket")
        url = f"s3://{bucket.name}/models"
        as_triton_names_it = f"s3://{bucket.meta.client.meta.endpoint_url}/{bucket.name}/models"
    kind = type(open_remote(url))
    for method in ("write", "upload", "copy"):
        monkeypatch.setattr(kind, method, slowed(getattr(kind, method)))
    start = embedded.supervised

    def polling(command, **options):
        kept = [word for word in command if not word.startswith(("--model-repository", "--disable-auto"))]
        polls = ["--model-control-mode=poll", "--repository-poll-secs=1", f"--model-repository={as_triton_names_it}"]
        return start([*kept, *polls], **options)

    # Auto-complete stays on, as by default: that is when Triton would load a model that has no config yet.
    monkeypatch.setattr(embedded, "supervised", polling)
    return url


@contextmanager
def asking(server, modules):
    """Yields what each model has answered with so far: the index of a release, or a fault."""
    answers, stop = collections.defaultdict(list), threading.Event()

    def ask(name):
        inputs, output, reference = QUESTIONS[name]
        right = [reference(module).detach().numpy() for module in modules]
        with closing(GrpcClient(Endpoint(server.grpc_url, 60))) as client:
            while not stop.wait(0.005):
                try:
                    got = client.infer(name, "", inputs, [output])[output]
                    matches = [index for index, one in enumerate(right) if np.allclose(got, one, atol=1e-5)]
                    answers[name].append(matches[0] if matches else "a wrong answer")
                except RequestFailed as error:
                    answers[name].append(error.message)

    threads = [threading.Thread(target=ask, args=[name]) for name in QUESTIONS]
    for thread in threads:
        thread.start()
    try:
        yield answers
    finally:
        stop.set()
        for thread in threads:
            thread.join()


def test_every_request_is_answered_rightly(releases, repository, place, cache, tmp_path):
    (old, new), modules = zip(*releases, strict=True)
    triton_builder.deploy(old, place)
    with Embedded(cache).launch(tmp_path, {}, timeout=120, load_all=True) as server, asking(server, modules) as answers:

        def until_answered_by(release):
            wait_for(lambda: all(answers[name][-1:] == [release] for name in QUESTIONS))

        until_answered_by(0)
        triton_builder.deploy(new, place)
        until_answered_by(1)
        assert triton_builder.validate(new, url=server.grpc_url).models[0].level == "served"

        adding = threading.Thread(target=triton_builder.deploy, args=[repository, place])
        adding.start()
        with closing(GrpcClient(Endpoint(server.grpc_url, 60))) as client:
            wait_for(lambda: client.newest_version("m"))
        triton_builder.validate(repository, url=server.grpc_url)  # whole, the moment that it is there
        adding.join()

        # Triton logs "loading" whenever the folder has changed, also for a version that it then keeps as it is.
        starts = [
            line
            for line in server.processes[0].output.lines()
            if re.search(r"ModelInstanceInitialize: alone_0_0\b", line)
        ]
        assert len(starts) == 2, "an upload beside the served version reloaded it"
        triton_builder.prune(place, keep=2)
        triton_builder.rollback(place, to=1)
        until_answered_by(0)
    for name, seen in answers.items():
        print(name, len(seen), "requests")
        assert [answer for answer, _ in itertools.groupby(seen)] == [0, 1, 0]
