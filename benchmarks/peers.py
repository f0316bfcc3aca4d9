"""`generate` and `transcribe` in int8, against CTranslate2 in int8 and llama.cpp at Q8_0. Neither is a dependency.

Accuracy is against transformers in fp32, on a text that no check has seen.
"""

import importlib.util
import math
import pydoc_data.topics
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import psutil
import torch
import transformers

import llama_cpp
from common import built, judge, parse_options, rates, served, workspace
from decoding import CLIENTS, GPT, PROMPT, SPEECH_SECONDS, TOKENS, WHISPER, generate, speech
from triton_builder.core.cases import as_bytes
from triton_builder.release.comparison.answers import word_errors
from triton_builder.verification.measures.whole import divergences

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT, POSITIONS = " ".join(pydoc_data.topics.topics["exceptions"].split()), 256


def converted(model: str, folder: Path, kind: Any) -> Any:
    import ctranslate2

    files = ctranslate2.converters.TransformersConverter(model).convert(str(folder / f"{kind.__name__}.ct2"))
    return kind(files, compute_type="int8", intra_threads=psutil.cpu_count())


def own_logits(repository: Path, tokens: list[int]) -> np.ndarray:
    """Feeds the served graph one token at a time, with the cache that it has made itself."""
    (graph,) = [file for file in repository.glob("*/1/model.onnx") if file.parts[-3] != "generate.cache"]
    session, rows = onnxruntime.InferenceSession(graph), []
    _, heads, _, width = session.get_inputs()[1].shape
    past = empty = np.zeros([1, heads, 0, width], np.float32)
    for token in tokens:
        inputs = {"input_ids": np.array([[token]]), "past": past, "recent": empty, "padding": np.array([[0]])}
        logits, present = session.run(None, inputs)
        past = np.concatenate([past, present], 2)
        rows.append(logits[0])
    return np.array(rows)


def original(name: str) -> tuple[Any, Any, list[int], np.ndarray]:
    """Returns the model, its tokenizer, the text's tokens, and the logits after each."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).requires_grad_(False)
    tokens = tokenizer(TEXT, verbose=False).input_ids[:POSITIONS]
    return model, tokenizer, tokens, model(torch.tensor([tokens])).logits[0].numpy()


def divergence(who: str, logits: np.ndarray, expected: np.ndarray) -> float:
    mean, agreement = divergences(logits, expected).mean(), (logits.argmax(1) == expected.argmax(1)).mean()
    print(f"     {who}: KL divergence {mean:.3g}, the same next token at {agreement:.1%} of the positions")
    return float(mean)


def measure_gpt(folder: Path, repeats: int) -> Iterator[bool]:
    import ctranslate2

    _, tokenizer, tokens, expected = original(GPT)
    repository, peer = built(GPT, folder, "cpu", "int8"), converted(GPT, folder, ctranslate2.Generator)
    ours = divergence("distilgpt2", own_logits(repository, tokens), expected)
    theirs = divergence("in CTranslate2", np.array(peer.forward_batch([tokens]))[0], expected)
    yield judge("distilgpt2, divergence against CTranslate2's", [ours], [theirs], "nats", 0, 1)
    options = {"max_length": TOKENS, "min_length": TOKENS, "include_prompt_in_result": False}
    with served(repository) as client, ThreadPoolExecutor(CLIENTS) as pool:
        for clients, least in ((1, 1.5), (CLIENTS, 1.2)):
            runs = {
                "ours": lambda n=clients: list(pool.map(generate, [client] * n, [PROMPT] * n, [TOKENS] * n)),
                "theirs": lambda n=clients: peer.generate_batch([tokenizer.tokenize(PROMPT)] * n, **options),
            }
            found = rates(runs, clients * TOKENS, repeats)
            what = f"distilgpt2 against CTranslate2, {clients} at once"
            yield judge(what, found["ours"], found["theirs"], "tokens/s", least, math.inf)


def measure_whisper(folder: Path, repeats: int) -> Iterator[bool]:
    import ctranslate2

    processor = transformers.AutoProcessor.from_pretrained(WHISPER)
    content, features = speech(folder, processor)
    expected = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(WHISPER).generate(features(), language="en")
    words = processor.decode(expected[0], skip_special_tokens=True).split()
    peer = converted(WHISPER, folder, ctranslate2.models.Whisper)
    inputs = {"audio": as_bytes([[content]]), "language": as_bytes([["en"]])}
    start = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]

    def theirs() -> str:
        (result,) = peer.generate(ctranslate2.StorageView.from_array(features().numpy()), [start], beam_size=1)
        return processor.decode(result.sequences_ids[0], skip_special_tokens=True)

    with served(built(WHISPER, folder, "cpu", "int8")) as client:
        runs = {
            "ours": lambda: client.infer("transcribe", 1, inputs, ["text"])["text"].item().decode(),
            "theirs": theirs,
        }
        errors = {who: word_errors(words, run().split()) for who, run in runs.items()}
        found = rates(runs, SPEECH_SECONDS, repeats)
    print(
        f"     whisper-tiny: of fp32's {len(words)} words, {errors['ours']} differ; in CTranslate2, {errors['theirs']}"
    )
    yield errors["ours"] <= errors["theirs"]
    yield judge("whisper-tiny against CTranslate2", found["ours"], found["theirs"], "times real time", 1, math.inf)


def measure_smol(folder: Path, repeats: int) -> Iterator[bool]:
    model, tokenizer, tokens, expected = original(SMOL)
    repository = built(SMOL, folder, "cpu", "int8", "dims.past.max=1023")  # as llama.cpp's context
    divergence("SmolLM2", own_logits(repository, tokens), expected)
    llama_cpp.write_gguf(model, tokenizer, folder / "smol.gguf")
    with served(repository) as client, llama_cpp.serving(folder / "smol.gguf") as url:
        agreement = (llama_cpp.next_tokens(url, tokens) == expected.argmax(1)).mean()
        print(f"     in llama.cpp: the same next token at {agreement:.1%} of the positions")
        prompt, options = tokenizer(PROMPT).input_ids, {"ignore_eos": True, "cache_prompt": False}
        runs = {
            "ours": lambda: generate(client, PROMPT, TOKENS),
            "theirs": lambda: llama_cpp.complete(url, prompt, TOKENS, **options),
        }
        found = rates(runs, TOKENS, repeats)
    yield judge("SmolLM2 against llama.cpp", found["ours"], found["theirs"], "tokens/s", 0.8, math.inf)


def main() -> None:
    options, held = parse_options(__doc__), []
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    with workspace() as folder:
        if importlib.util.find_spec("ctranslate2"):
            held += [*measure_gpt(folder, options.repeats), *measure_whisper(folder, options.repeats)]
        else:
            print("     CTranslate2 was not run; pip install ctranslate2 adds it")
        if llama_cpp.is_installed():
            held += measure_smol(folder, options.repeats)
        else:
            print("     llama.cpp was not run; it needs llama-server on PATH, and pip install gguf")
    sys.exit(not all(held))


if __name__ == "__main__":
    main()
