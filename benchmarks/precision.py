"""`keep_fp32: auto`, and calibrated int8 and fp8, on unseen data and on the task's own samples."""

import contextlib
import importlib.util
import io
import math
import pydoc_data.topics
import random
import re
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import onnxruntime
import PIL.Image
import torch
import transformers

import triton_builder
from common import MINILM, interleaved, judge, parse_options, workspace
from triton_builder.serving.repository.manifest_file import read_manifest
from triton_builder.system.hardware import choose_gpu
from triton_builder.tasks.samples import usual_texts

RESNET, BERT, CONVNET = "microsoft/resnet-50", "all_minilm_l6_v2", "resnet_50"
BY_HAND = "[model.model.encoder.conv*, model.model.encoder.layers.0, model.model.encoder.layers.1]"
CALIBRATED_PHOTOS = ("astronaut.png", "coffee.png", "ihc.png", "camera.png", "hubble_deep_field.jpg")
TESTED_PHOTOS = ("chelsea.png", "rocket.jpg", "motorcycle_right.png", "coins.png")
SAMPLES, CROPS = 300, 300


def build(model: str, folder: Path, name: str, target: str, *keys: str, **options: object) -> tuple[Path, float]:
    """Returns the repository of the spec that `init` writes, with these keys of one model changed, and its seconds."""
    if not (spec := folder / model / "builder.yaml").exists():
        triton_builder.init(model, spec)
    repository, start = spec.with_name(f"repository_{len(list(spec.parent.iterdir()))}"), time.perf_counter()
    triton_builder.build(
        spec, [f"models.{name}.{key}" for key in keys], repository=repository, target=target, **options
    )
    return repository, time.perf_counter() - start


def measure_auto(folder: Path, target: str) -> Iterator[bool]:
    for model, name, baseline, most in (
        ("openai/whisper-tiny", "whisper_tiny_encoder", ["precision=fp16", f"keep_fp32={BY_HAND}"], None),
        ("google-t5/t5-small", "t5_small_encoder", [], 1 / 3),
        ("google-t5/t5-small", "t5_small_decoder", [], 1 / 3),
    ):
        (usual, once), (auto, seconds) = (
            build(model, folder, name, target, "format=tensorrt", *keys, only=[name], server="none", cache=False)
            for keys in (baseline, ["precision=fp16", "keep_fp32=auto"])
        )
        found, limit = read_manifest(auto / name), most or read_manifest(usual / name).lowering.fp32_share
        print(f"     {name}: error {found.error:.2g} with {found.lowering.keep_fp32} in fp32")
        yield judge(f"{name}, multiply-adds in fp32", [100 * found.lowering.fp32_share], [100 * limit], "%", 0, 1)
        yield judge(f"{name}, auto against one build", [seconds], [once], "s", 0, 3)


def graph_of(repository: Path, name: str, *, as_written: bool) -> onnxruntime.InferenceSession | None:
    """None for a plan that a GPU has built, which its own build has checked on the held-out third."""
    if not (file := repository / name / "1/model.onnx").exists():
        print(f"     {name}: {', '.join(map(str, read_manifest(repository / name).measures))}")
        return None
    options = onnxruntime.SessionOptions()
    if as_written:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
        options.add_session_config_entry("session.disable_quant_qdq", "1")
    return onnxruntime.InferenceSession(file, options)


def measure_text(folder: Path, target: str, repeats: int) -> Iterator[bool]:
    prose = " ".join(" ".join(pydoc_data.topics.topics.values()).split())
    sentences = sorted(set(re.findall(r"[A-Z][a-z][^.]{15,300}\.", prose)))
    random.Random(0).shuffle(sentences)
    (data := folder / "texts.txt").write_text("\n".join(sentences[:SAMPLES]))
    tokenizer = transformers.AutoTokenizer.from_pretrained(MINILM)
    texts = [*sentences[SAMPLES : 2 * SAMPLES], *usual_texts().values()]
    requests = [dict(tokenizer([text], return_tensors="np", truncation=True, max_length=256)) for text in texts]
    low = f"calibration={data}", "keep_fp32=auto"
    kinds = {"fp32": [], "int8": ["precision=int8", *low], "fp8": ["precision=fp8", "format=tensorrt", *low]}
    if (gpu := choose_gpu(target)) and (lack := gpu.why_lacks("fp8")):
        print(f"     MiniLM in fp8 is left out: {lack}")
        del kinds["fp8"]
    built = {kind: build(MINILM, folder, BERT, target, *keys)[0] for kind, keys in kinds.items()}
    graphs = {kind: graph_of(one, BERT, as_written=kind == "fp8") for kind, one in built.items()}
    vectors = {
        kind: np.concatenate([one.run(None, each)[0] for each in requests]) for kind, one in graphs.items() if one
    }
    for kind in vectors.keys() - {"fp32"}:
        least = (vectors[kind] * vectors["fp32"]).sum(1).min()
        print(f"     MiniLM in {kind}: {read_manifest(built[kind] / BERT).lowering.fp32_share:.1%} of the work in fp32")
        yield judge(f"MiniLM in {kind}, least cosine of {len(texts)} texts", [least], [1], "", 0.99, math.inf)
    small, large = ((built[kind] / BERT / "1/model.onnx").stat().st_size / 1e6 for kind in ("int8", "fp32"))
    yield judge("MiniLM in int8, file", [small], [large], "MB", 0, 0.4)
    with contextlib.ExitStack() as stack:
        urls = {kind: stack.enter_context(triton_builder.serve(built[kind])).grpc_url for kind in ("int8", "fp32")}

        def rate(kind: str) -> float:
            options = {"models": [BERT], "url": urls[kind], "concurrency": [8], "max_seconds": 5}
            return triton_builder.bench(built[kind], **options).results[0].throughput

        rates = interleaved({kind: lambda kind=kind: rate(kind) for kind in urls}, repeats)
    yield judge("MiniLM in int8, served", rates["int8"], rates["fp32"], "rows/s", 1.5, math.inf)


def crops(photos: tuple[str, ...], count: int) -> Iterator[bytes]:
    home, rng = Path(importlib.util.find_spec("skimage").origin).with_name("data"), random.Random(0)
    for index in range(count):
        photo = PIL.Image.open(home / photos[index % len(photos)]).convert("RGB")
        width, height = (round(side * rng.uniform(0.5, 1)) for side in photo.size)
        left, top = rng.randint(0, photo.width - width), rng.randint(0, photo.height - height)
        photo.crop((left, top, left + width, top + height)).save(file := io.BytesIO(), "PNG")
        yield file.getvalue()


def measure_images(folder: Path, target: str) -> Iterator[bool]:
    (data := folder / "photos").mkdir()
    for index, file in enumerate(crops(CALIBRATED_PHOTOS, SAMPLES)):
        (data / f"{index:03}.png").write_bytes(file)
    keys = "format=tensorrt", "precision=int8", f"calibration={data}", "keep_fp32=auto"
    repository, _ = build(RESNET, folder, CONVNET, target, *keys)
    manifest = read_manifest(repository / CONVNET)
    print(
        f"     resnet-50 in int8: {manifest.lowering.fp32_share:.1%} in fp32; {manifest.plans[0].library} compiled it"
    )
    if graph := graph_of(repository, CONVNET, as_written=True):
        processor = transformers.AutoImageProcessor.from_pretrained(RESNET, backend="pil")
        model, same = transformers.AutoModelForImageClassification.from_pretrained(RESNET), 0
        for file in crops(TESTED_PHOTOS, CROPS):
            pixels = processor(PIL.Image.open(io.BytesIO(file)), return_tensors="pt").pixel_values
            with torch.no_grad():
                same += (
                    graph.run(None, {"pixel_values": pixels.numpy()})[0].argmax()
                    == model(pixels).logits.argmax().item()
                )
        yield judge("resnet-50 in int8, the same top class", [same], [CROPS], "crops", 0.97, math.inf)


def main() -> None:
    options = parse_options(__doc__)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with workspace() as folder:
        held = [*measure_auto(folder, options.target), *measure_text(folder, options.target, options.repeats)]
        held += measure_images(folder, options.target)
    sys.exit(not all(held))


if __name__ == "__main__":
    main()
