"""On the real server. No test depends on a time: budgets and baselines are far out of reach, or impossible to miss."""

import contextlib
import csv
import functools
import http.server
import json
import shutil
import signal
import socket
import ssl
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import psutil
import pytest
import urllib3

import triton_builder
from helpers import COMMAND, ROOT, run, running, save_weights, wait_for
from triton_builder import InputError, MachineError
from triton_builder.performance.measurement.measurement import Measurement
from triton_builder.performance.measurement.results import BenchReport
from triton_builder.system.saved import read_saved

QUICK = {"window": 0.03, "max_seconds": 0.2}
FLAGS = ["--window=0.03", "--max-seconds=0.2"]


@pytest.fixture(scope="module")
def server(codec):
    with triton_builder.serve(codec[1].repository, server="embedded") as running:
        yield running


@pytest.fixture
def bench(codec, server):
    return functools.partial(triton_builder.bench, codec[1].repository, url=server.grpc_url, **QUICK)


def test_with_no_flag_but_the_repository_every_model_is_measured(codec, tmp_path):
    done = run("bench", codec[1].repository, "--server=embedded", "--json", "--csv", tmp_path / "out.csv", *FLAGS)
    results = json.loads(done.stdout)["results"]
    assert sorted(result["model"] for result in results) == ["decoder", "encoder", "half", "roundtrip"]
    for result, row in zip(results, csv.DictReader((tmp_path / "out.csv").read_text().splitlines()), strict=True):
        assert (result["concurrency"], result["sizes"], result["reference"]) == (
            1,
            [{"batch": 1, "seq": 16}],
            "pytorch",
        )
        assert (result["errors"], result["wrong"], result["checked"] > 0) == (0, 0, True)
        assert 0 < result["latency_ms"]["p50"] <= result["latency_ms"]["p99"] == float(row["p99_ms"])


@pytest.mark.parametrize("shared_memory", [False, True])
@pytest.mark.parametrize("protocol", ["grpc", "http"])
def test_sweeps(bench, server, protocol, shared_memory):
    before = set(Path("/dev/shm").glob("triton_builder_region_*"))
    options = {"url": getattr(server, f"{protocol}_url"), "shared_memory": shared_memory}
    report = bench(models=["half"], concurrency=[3], request_rate=[400], batch=[1, 4], dims={"seq": [62]}, **options)
    assert report.failures == []
    settings = [(one.protocol, one.sizes[0]["batch"], one.concurrency, one.request_rate) for one in report.results]
    assert settings == [(protocol, rows, *load) for rows in (1, 4) for load in ((3, None), (None, 400))]
    assert set(report.results[2].server.batch_sizes) == {4}
    assert set(Path("/dev/shm").glob("triton_builder_region_*")) <= before


def test_mixed_sizes(bench):
    (given,) = bench(models=["encoder"], mixed=True, dims={"seq": [4, 6, 64]}).results
    assert ([sizes["seq"] for sizes in given.sizes], given.reference, given.wrong) == ([4, 6, 64], "idle server", 0)
    (recorded,) = bench(models=["decoder"], mixed=True).results
    assert (len(recorded.sizes) > 3, recorded.reference, recorded.wrong) == (True, "pytorch", 0)


def test_a_server_with_other_weights_is_found_out(codec, server, tmp_path):
    spec = shutil.copytree(codec[0].parent, tmp_path / "other") / "builder.yaml"
    save_weights(spec.parent, "Codec", seed=8)
    repository = triton_builder.build(spec, only="encoder", repository=tmp_path / "models", server="none").repository
    done = run("bench", repository, "--url", server.grpc_url, *FLAGS)
    assert done.returncode == 1
    assert "answers that were checked are wrong" in done.stderr
    assert "rows/s" in done.stdout


@pytest.mark.parametrize("protocol", ["grpc", "http"])
def test_a_server_that_goes_away_ends_the_sweep_and_keeps_its_results(repository, monkeypatch, protocol):
    def stop_and_run(self, load):
        if load.request_rate:
            serving.close()
        return measure(self, load)

    measure = Measurement.run
    monkeypatch.setattr(Measurement, "run", stop_and_run)
    with contextlib.ExitStack() as serving:
        url = getattr(serving.enter_context(triton_builder.serve(repository, server="embedded")), f"{protocol}_url")
        report = triton_builder.bench(repository, url=url, concurrency=[1], request_rate=[400, 500], **QUICK)
    sound, gone = report.results
    assert (sound.errors, gone.errors) == (0, gone.requests)
    assert [word in " ".join(gone.notes) for word in ("cut short", "stable", "keep up")] == [True, False, False]
    assert report.failures[-1] == "the server stopped answering after 2 of 3 measurements"


def test_a_launched_server_that_dies_leaves_the_results_so_far(repository, monkeypatch, tmp_path):
    def kill_and_run(self, load):
        if load.request_rate:
            (triton,) = [child for child in set(psutil.Process().children()) - others if child.name() == "tritonserver"]
            triton.kill()
            wait_for(lambda: not running([triton]))
        return measure(self, load)

    measure, others, saved = Measurement.run, set(psutil.Process().children()), tmp_path / "saved.json"
    monkeypatch.setattr(Measurement, "run", kill_and_run)
    triton_builder.bench(repository, server="embedded", concurrency=[1], request_rate=[400], save=saved, **QUICK)
    document = json.loads(saved.read_text())
    assert [bool(result["errors"]) for result in document["results"]] == [False, True]
    assert document["failures"][-1].startswith("Triton was killed")


def test_a_repeated_flag_adds_to_its_list_and_nothing_is_measured_twice(codec, server):
    lists = ["--concurrency=1,2", "--concurrency=3,1", "--dim=seq=4", "--dim=seq=8,4", "--batch=1,1"]
    done = run("bench", codec[1].repository, "--url", server.grpc_url, "--model=encoder", "--json", *lists, *FLAGS)
    measured = [(result["sizes"][0]["seq"], result["concurrency"]) for result in json.loads(done.stdout)["results"]]
    assert measured == [(4, 1), (4, 2), (4, 3), (8, 1), (8, 2), (8, 3)]


def test_budgets_and_baselines(bench, tmp_path):
    measure, saved = functools.partial(bench, models=["encoder"]), tmp_path / "saved.json"
    assert measure(latency_budget=10**6, save=saved).failures == []
    assert "p99 is" in measure(latency_budget=10**-6, percentile="p99").failures[0]
    assert "no such measurement" in measure(concurrency=[2], baseline=saved).failures[0]
    document = json.loads(saved.read_text())
    for latency, throughput, said in (
        (1e6, 1e-6, ""),
        (1e-6, 1e-6, "p95 rose"),
        (1e6, 1e9, "throughput fell"),
        (1e-6, 1e9, "ms and throughput fell"),
    ):
        document["results"][0]["latency_ms"]["p95"], document["results"][0]["throughput"] = latency, throughput
        saved.write_text(json.dumps(document))
        failures = measure(baseline=saved, save=saved).failures
        assert [said in failure for failure in failures] == ([True] if said else [])
        assert (json.loads(saved.read_text()) == document) == bool(said)


def test_a_server_that_falls_behind_fails_any_budget(bench):
    (failure,) = bench(models=["encoder"], request_rate=[10**9], latency_budget=10**9, window=0.5).failures
    assert "does not keep up" in failure


def test_a_saved_benchmark_of_format_1_still_opens(bench):
    (failure,) = bench(models=["encoder"], baseline=Path(__file__).parents[1] / "stored/bench_1.json").failures
    assert "p95 rose from 1e-06" in failure


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"models": ["encodr"]}, "did you mean 'encoder'"),
        ({"dims": {"sek": [4]}}, "did you mean 'seq'"),
        ({"dims": {"seq": [5]}}, "from 4 to 64 in steps of 2, not 5"),
        ({"models": ["decoder"], "dims": {"seq": [6]}}, "Choose from the recorded sizes"),
        ({"request_rate": [0.01]}, "bring too few"),
        ({"save": Path(__file__).parents[2] / "docs/builder.schema.json"}, "is not a result of bench"),
        ({"csv": "."}, "is a folder"),
        ({"concurrency": [0]}, "above 0"),
        ({"headers": {"a": "b\r\nc: d"}}, "characters that a header cannot have"),
        ({"max_regression": 5}, "nothing to compare with"),
        ({"baseline": __file__}, "not a result of bench"),
        ({"ca_cert": __file__}, "certificate cannot be read"),
    ],
)
def test_bad_arguments(bench, options, said):
    with pytest.raises(InputError, match=said):
        bench(**options)


@pytest.fixture(scope="module")
def certificate(tmp_path_factory):
    """Self-signed, with its key: the authority, the server's and the client's in one."""
    folder = tmp_path_factory.mktemp("tls")
    command = "openssl req -x509 -newkey rsa:2048 -nodes -keyout key -out cert -subj /CN=test -addext"
    subprocess.run([*command.split(), "subjectAltName=IP:127.0.0.1"], cwd=folder, check=True, capture_output=True)
    (folder / "both.pem").write_bytes((folder / "cert").read_bytes() + (folder / "key").read_bytes())
    return folder / "both.pem"


@pytest.fixture
def https_gateway(server, certificate):
    class Forward(http.server.BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_GET(self):
            self.connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            if self.headers["Authorization"] != "Bearer sesame":
                return self.send_error(401)
            url = f"http://{server.http_url}{self.path}"
            answer = urllib3.request(self.command, url, body=body, headers=dict(self.headers))
            self.send_response(answer.status)
            for header in answer.headers.items():
                self.send_header(*header)
            self.end_headers()
            return self.wfile.write(answer.data)

        do_POST = do_GET

    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=certificate)
    context.load_cert_chain(certificate)
    context.verify_mode = ssl.CERT_REQUIRED
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Forward) as gateway:
        gateway.socket = context.wrap_socket(gateway.socket, server_side=True)
        threading.Thread(target=gateway.serve_forever, args=[0.01]).start()
        yield f"https://127.0.0.1:{gateway.server_port}"
        gateway.shutdown()


@pytest.fixture
def grpcs_gateway(server, certificate):
    class Forward(grpc.GenericRpcHandler):
        def service(self, call):
            if ("authorization", "Bearer sesame") not in call.invocation_metadata:
                return None
            return grpc.unary_unary_rpc_method_handler(lambda request, _: upstream.unary_unary(call.method)(request))

    pem, gateway = certificate.read_bytes(), grpc.server(ThreadPoolExecutor(2), [Forward()])
    port = gateway.add_secure_port("127.0.0.1:0", grpc.ssl_server_credentials([(pem, pem)], pem, True))
    with grpc.insecure_channel(server.grpc_url, [("grpc.enable_http_proxy", 0)]) as upstream:
        gateway.start()
        yield f"grpcs://127.0.0.1:{port}"
        gateway.stop(0)


@pytest.mark.parametrize("gateway", ["https_gateway", "grpcs_gateway"])
def test_tls_and_headers(bench, certificate, request, gateway):
    measure = functools.partial(bench, models=["encoder"], url=request.getfixturevalue(gateway))
    needed = {"ca_cert": certificate, "client_cert": certificate, "headers": {"Authorization": "Bearer sesame"}}
    report = measure(**needed)
    assert report.failures == []
    assert "sesame" not in report.model_dump_json()
    for left_out in needed:
        with pytest.raises(MachineError, match="no Triton answers"):
            measure(**{key: value for key, value in needed.items() if key != left_out})


def test_ctrl_c_keeps_what_was_measured(repository, tmp_path):
    options = ["--concurrency=1,2,3,4", "--window=0.2", "--max-seconds=1", "--server=embedded", "--json"]
    shutil.copy(earlier := ROOT / "tests/stored/bench_1.json", tmp_path / "bench.json")
    command = [*COMMAND, "bench", repository, *options, "--save", tmp_path / "bench.json"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as bench:
        assert any("(2 of 4)" in line for line in bench.stderr)
        bench.send_signal(signal.SIGINT)
        printed = json.loads(bench.communicate()[0])
    assert (bench.returncode, printed["interrupted"], printed["results"][0]["concurrency"]) == (130, True, 1)
    saved = json.loads((tmp_path / "bench.json").read_text())
    kept = read_saved(BenchReport, earlier, "bench").model_dump(mode="json")["results"]
    assert saved == printed | {"results": printed["results"] + kept}
