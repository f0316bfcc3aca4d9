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
from common import built, judge, parse_options, rates, served, show_limit, workspace
from decoding import CLIENTS, GPT, PROMPT, SPEECH_SECONDS, TOKENS, WHISPER, generate, speech
from triton_builder.core.cases import as_bytes
from triton_builder.release.comparison.answers import word_errors
from triton_builder.verification.measures.whole import divergences

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WHISPER_START = ["<|startoftranscript|>", "<|en|>", "<|transcribe|>", "<|notimestamps|>"]
TEXT, POSITIONS = " ".join(pydoc_data.topics.topics["exceptions"].split()), 256


def converted(model: str, folder: Path, kind: Any) -> Any:
    import ctranslate2

    files = ctranslate2.converters.TransformersConverter(model).convert(str(folder / f"{kind.__name__}.ct2"))
    return kind(files, compute_type="int8", intra_threads=psutil.cpu_count())


def graph_of(repository: Path, suffix: str = "") -> onnxruntime.InferenceSession:
    (file,) = [one for one in repository.glob(f"*{suffix}/1/model.onnx") if not one.parts[-3].endswith(".cache")]
    return onnxruntime.InferenceSession(file)


def own_logits(step: onnxruntime.InferenceSession, tokens: list[int], **encoded: np.ndarray) -> np.ndarray:
    """Feeds the served graph one token at a time, with the cache that it has made itself."""
    _, heads, _, width = step.get_inputs()[1].shape
    past = empty = np.zeros([1, heads, 0, width], np.float32)
    rows = []
    for token in tokens:
        inputs = {"input_ids": np.array([[token]]), "past": past, "recent": empty, "padding": np.array([[0]])}
        logits, present = step.run(None, inputs | encoded)
        past = np.concatenate([past, present], 2)
        rows.append(logits[0])
    return np.array(rows)


def steps_alone(step: onnxruntime.InferenceSession, rows: int, count: int, past: int, **encoded: np.ndarray) -> None:
    """Runs the graph `count` times, with no server, no prompt and no choice of a token. No task can be faster.

    `past` is the length of the cache half-way through the text, and `recent` is half full.
    """
    _, heads, _, width = step.get_inputs()[1].shape
    inputs = {name: np.zeros([rows, 1], np.int64) for name in ("input_ids", "padding")}
    inputs |= {name: np.ones([rows, heads, size, width], np.float32) for name, size in (("past", past), ("recent", 8))}
    for _ in range(count):
        step.run(None, inputs | encoded)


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
    step = graph_of(repository)
    ours = divergence("distilgpt2", own_logits(step, tokens), expected)
    theirs = divergence("in CTranslate2", np.array(peer.forward_batch([tokens]))[0], expected)
    yield judge("distilgpt2, divergence against CTranslate2's", [ours], [theirs], "nats", 0, 1)
    options = {"max_length": TOKENS, "min_length": TOKENS, "include_prompt_in_result": False}
    with served(repository) as client, ThreadPoolExecutor(CLIENTS) as pool:
        for clients, least in ((1, 1.5), (CLIENTS, 1.2)):
            runs = {
                "ours": lambda n=clients: list(pool.map(generate, [client] * n, [PROMPT] * n, [TOKENS] * n)),
                "theirs": lambda n=clients: peer.generate_batch([tokenizer.tokenize(PROMPT)] * n, **options),
                "graph": lambda n=clients: steps_alone(step, n, TOKENS, past=64),
            }
            found = rates(runs, clients * TOKENS, repeats)
            what = f"distilgpt2 against CTranslate2, {clients} at once"
            yield judge(what, found["ours"], found["theirs"], "tokens/s", least, math.inf)
            show_limit(found["graph"], found["theirs"], "tokens/s")


def whisper_divergences(repository: Path, peer: Any, model: Any, features: Any) -> tuple[float, float]:
    """Returns ours and CTranslate2's, with both fed the tokens that fp32 has chosen."""
    import ctranslate2

    *tokens, _end = model.generate(features, language="en", return_dict_in_generate=True)["sequences"][0].tolist()
    first = len(WHISPER_START)
    expected = model(features, decoder_input_ids=torch.tensor([tokens])).logits[0, first - 1 :].numpy()
    (states,) = graph_of(repository, "encoder").run(None, {"input_features": features.numpy()})
    ours = own_logits(graph_of(repository, "decoder"), tokens, encoder_hidden_states=states)[first - 1 :]
    # CTranslate2 takes the text in its prompt as forced choices, and returns the logits of each choice.
    options = {"beam_size": 1, "return_logits_vocab": True, "suppress_blank": False, "suppress_tokens": []}
    (result,) = peer.generate(ctranslate2.StorageView.from_array(features.numpy()), [tokens[:-1]], **options)
    theirs = np.array([np.array(logits) for logits in result.logits[0]])[: len(expected)]
    return divergence("whisper-tiny", ours, expected), divergence("in CTranslate2", theirs, expected)


def measure_whisper(folder: Path, repeats: int) -> Iterator[bool]:
    import ctranslate2

    processor = transformers.AutoProcessor.from_pretrained(WHISPER)
    model = transformers.AutoModelForSpeechSeq2Seq.from_pretrained(WHISPER).requires_grad_(False)
    content, features = speech(folder, processor)
    (tokens,) = model.generate(features(), language="en")
    words = processor.decode(tokens, skip_special_tokens=True).split()
    repository, peer = built(WHISPER, folder, "cpu", "int8"), converted(WHISPER, folder, ctranslate2.models.Whisper)
    our_divergence, their_divergence = whisper_divergences(repository, peer, model, features())
    yield judge("whisper-tiny, divergence against CTranslate2's", [our_divergence], [their_divergence], "nats", 0, 1)
    inputs = {"audio": as_bytes([[content]]), "language": as_bytes([["en"]])}
    encoder, step = graph_of(repository, "encoder"), graph_of(repository, "decoder")

    def theirs() -> str:
        (result,) = peer.generate(ctranslate2.StorageView.from_array(features().numpy()), [WHISPER_START], beam_size=1)
        return processor.decode(result.sequences_ids[0], skip_special_tokens=True)

    def graphs_alone() -> None:
        (states,) = encoder.run(None, {"input_features": features().numpy()})
        steps_alone(step, 1, len(tokens), past=24, encoder_hidden_states=states)

    with served(repository) as client:
        runs = {
            "ours": lambda: client.infer("transcribe", 1, inputs, ["text"])["text"].item().decode(),
            "theirs": theirs,
        }
        errors = {who: word_errors(words, run().split()) for who, run in runs.items()}
        found = rates(runs | {"graph": graphs_alone}, SPEECH_SECONDS, repeats)
    print(
        f"     whisper-tiny: of fp32's {len(words)} words, {errors['ours']} differ; in CTranslate2, {errors['theirs']}"
    )
    yield errors["ours"] <= errors["theirs"]
    yield judge("whisper-tiny against CTranslate2", found["ours"], found["theirs"], "times real time", 1, math.inf)
    show_limit(found["graph"], found["theirs"], "times real time")


def measure_smol(folder: Path, repeats: int) -> Iterator[bool]:
    model, tokenizer, tokens, expected = original(SMOL)
    repository = built(SMOL, folder, "cpu", "int8", "dims.past.max=1023")  # as llama.cpp's context
    divergence("SmolLM2", own_logits(graph_of(repository), tokens), expected)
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
