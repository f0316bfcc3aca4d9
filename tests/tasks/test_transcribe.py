"""`transcribe` with a decoder, against transformers' pipeline, for tiny models with random weights."""

import json

import numpy as np
import onnx
import peft
import pytest
import tokenizers
import torch
import transformers

from helpers import export, load
from tasks_in_process import ask, drafted, written
from tiny_transformers import byte_tokenizer, save_model
from triton_builder import InputError
from triton_builder.core.cases import as_bytes
from triton_builder.tasks import samples
from triton_builder.tasks.runtime.whisper_tokens import WhisperTokens

SPECIAL = [
    *("endoftext", "startoftranscript", "en", "de", "translate", "transcribe"),
    *("startoflm", "startofprev", "nospeech", "notimestamps"),
]
TOKEN = {name: 256 + index for index, name in enumerate(SPECIAL)}
WINDOW_SECONDS, TIMES = 3, 151
HALVES = {
    f"{half}_{key}": size
    for half in ("encoder", "decoder")
    for key, size in {"layers": 1, "attention_heads": 2, "ffn_dim": 16}.items()
}
GENERATION = {
    "decoder_start_token_id": TOKEN["startoftranscript"],
    "eos_token_id": TOKEN["endoftext"],
    "pad_token_id": TOKEN["endoftext"],
    "max_length": 24,
    "is_multilingual": True,
    "lang_to_id": {f"<|{code}|>": TOKEN[code] for code in ("en", "de")},
    "task_to_id": {task: TOKEN[task] for task in ("translate", "transcribe")},
    "no_timestamps_token_id": TOKEN["notimestamps"],
    "prev_sot_token_id": TOKEN["startofprev"],
    "max_initial_timestamp_index": 10,
    "suppress_tokens": [*range(94, 256), *(TOKEN[name] for name in SPECIAL[1:-1])],
}
FORCED = [[1, TOKEN["de"]], [2, TOKEN["translate"]], [3, TOKEN["notimestamps"]]]
SPEECH, RATE = samples.speech()


def save_whisper(folder, **generation):
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    names = [f"<|{name}|>" for name in SPECIAL]
    vocabulary = {token: index for index, token in enumerate([*alphabet, *names])}
    tokenizer = transformers.WhisperTokenizer(vocabulary, [], extra_special_tokens=names[1:])
    tokenizer.add_tokens([f"<|{index * 0.02:.2f}|>" for index in range(TIMES)])
    sizes = {"d_model": 16, "max_source_positions": TIMES - 1, "max_target_positions": 48, "vocab_size": len(tokenizer)}
    ids = {key: GENERATION[key] for key in ("decoder_start_token_id", "eos_token_id", "pad_token_id")}
    extractor = transformers.WhisperFeatureExtractor(chunk_length=WINDOW_SECONDS)
    save_model(folder, "WhisperForConditionalGeneration", tokenizer, extractor, **HALVES, **sizes, **ids, init_std=0.8)
    settings = {key: value for key, value in (GENERATION | generation).items() if value is not None}
    (folder / "generation_config.json").write_text(json.dumps(settings))


def pipeline_says(folder, sound, timestamps=False, prompt=None, **options):
    pipeline = transformers.pipeline("automatic-speech-recognition", str(folder), device="cpu")
    options = {"num_beams": pipeline.model.generation_config.num_beams or 1, "temperature": 0.0} | options
    config = pipeline.model.generation_config.to_dict()
    options |= {key: value for key, value in config.items() if key in ("no_speech_threshold", "logprob_threshold")}
    if prompt:
        options["prompt_ids"] = pipeline.tokenizer.get_prompt_ids(prompt, return_tensors="pt")
    sound = samples.mono_samples(samples.audio_file(sound, RATE), 16_000)
    return pipeline(sound, generate_kwargs=options, return_timestamps=timestamps or None)


@pytest.mark.parametrize(
    ("generation", "request_"),
    [
        ({}, {}),
        ({}, {"language": "German", "task": "translate"}),
        ({}, {"prompt": "Ships"}),
        ({"forced_decoder_ids": FORCED}, {}),
        ({"forced_decoder_ids": FORCED}, {"language": "en"}),
        ({"forced_decoder_ids": [[1, None], [2, TOKEN["transcribe"]]]}, {}),
        ({"language": "<|de|>", "task": "transcribe"}, {}),
        ({"is_multilingual": False, "lang_to_id": None, "task_to_id": None}, {}),
        ({"num_beams": 3}, {}),
        ({"condition_on_prev_tokens": True}, {}),
        ({"condition_on_prev_tokens": True}, {"prompt": "Ships"}),
        ({"no_speech_threshold": 1e-9, "logprob_threshold": -0.9}, {}),
    ],
    ids=str,
)
def test_whisper_gives_the_pipelines_text_and_segments(tmp_path, generation, request_):
    save_whisper(tmp_path / "net", **generation)
    task = written(tmp_path, "transcribe")
    short, long = SPEECH[: 2 * RATE], SPEECH[: 8 * RATE]
    plain = ask(task, audio=samples.audio_file(short, RATE), **request_)
    assert (plain["text"], plain["duration"]) == (pipeline_says(tmp_path / "net", short, **request_)["text"].strip(), 2)
    timed = ask(task, audio=samples.audio_file(long, RATE), timestamps=True, **request_)
    expected = pipeline_says(tmp_path / "net", long, timestamps=True, **request_)
    assert json.loads(timed["segments"]) == json.loads(json.dumps(expected["chunks"]))
    assert timed["text"] == expected["text"].strip()


def test_long_recordings_that_share_steps_each_hear_their_own_windows(tmp_path):
    save_whisper(tmp_path / "net")
    task = written(tmp_path, "transcribe")
    # Detecting a language takes more steps, so the second row starts its next window while the first still decodes.
    files, languages = [samples.audio_file(SPEECH[start * RATE : 8 * RATE], RATE) for start in (0, 1)], ["", "en"]
    request = {"audio": as_bytes([[file] for file in files]), "language": as_bytes([[one] for one in languages])}
    alone = [ask(task, audio=file, language=one)["text"] for file, one in zip(files, languages, strict=True)]
    assert [text.decode() for text in task.answer(request)["text"].flat] == alone
    with pytest.raises(InputError, match="timestamps must be the same for all rows"):
        task.answer(request | {"timestamps": np.array([[True], [False]])})
    with pytest.raises(InputError, match="audio is a data URL that is not base64"):
        ask(task, audio=b"data:audio/wav,RIFF")


@pytest.mark.parametrize("is_adapted", [False, True])
def test_whispers_step_attends_to_the_encoders_states(tmp_path, is_adapted):
    save_whisper(base := tmp_path / ("base" if is_adapted else "net"))
    model = transformers.WhisperForConditionalGeneration.from_pretrained(base)
    if is_adapted:
        lora = peft.LoraConfig(target_modules=["k_proj", "v_proj"], init_lora_weights=False)
        (model := peft.get_peft_model(model, lora).eval()).save_pretrained(tmp_path / "net")
    assert list(drafted(tmp_path)["models"]) == ["net_encoder", "net_decoder"]
    step = load(export(tmp_path / "builder.yaml", "net_decoder"))
    generator = torch.Generator().manual_seed(0)
    states, ids = torch.randn(2, TIMES - 1, 16, generator=generator), torch.randint(256, [2, 3], generator=generator)
    empty = torch.zeros(2, 4, 0, 8)
    logits, _ = step(ids, empty, empty, torch.zeros(2, 1).long(), states)
    assert torch.allclose(logits, model(encoder_outputs=[states], decoder_input_ids=ids).logits[:, -1], atol=1e-3)


@pytest.mark.parametrize("kept", [[], ["*.encoder_attn.k_proj"]])
def test_whispers_step_builds_in_fp16_and_can_keep_the_projection_of_its_keys(tmp_path, kept):
    save_whisper(tmp_path / "net")
    spec = drafted(tmp_path)
    spec["models"]["net_decoder"] |= {"precision": "fp16", "tolerance": 0.05, "keep_fp32": kept}
    (tmp_path / "builder.yaml").write_text(json.dumps(spec))
    graph = onnx.load(export(tmp_path / "builder.yaml", "net_decoder").folder / "artifact/model.onnx").graph
    in_fp32 = [weight.name for weight in graph.initializer if weight.data_type == onnx.TensorProto.FLOAT]
    assert ["encoder_attn.k_proj" in name for name in in_fp32] == [True] * len(kept)


def test_a_whisper_spec_with_a_model_for_keys_and_values_gives_the_same_text(tmp_path):
    save_whisper(tmp_path / "net")
    audio, spec = samples.audio_file(SPEECH[:RATE], RATE), drafted(tmp_path)
    expected = ask(written(tmp_path, "transcribe"), audio=audio)["text"]
    inputs = spec["models"]["net_decoder"]["inputs"]
    states = {"encoder_hidden_states": inputs.pop("encoder_hidden_states")}
    cross = {"source": "net", "method": "cross", "format": "onnx", "inputs": states, "outputs": ["cross"]}
    spec["models"]["net_cross"], inputs["cross"] = cross, {"from": "net_cross.cross"}
    (tmp_path / "builder.yaml").write_text(json.dumps(spec))
    assert ask(written(tmp_path, "transcribe"), audio=audio)["text"] == expected != ""


def test_a_window_of_no_speech_is_dropped(tmp_path):
    save_whisper(tmp_path / "net", no_speech_threshold=0.0, logprob_threshold=0.0)
    assert ask(written(tmp_path, "transcribe"), audio=samples.audio_file(SPEECH[:RATE], RATE))["text"] == ""


def test_a_poor_text_is_decoded_again_at_the_next_temperature(tmp_path):
    save_whisper(tmp_path / "net")
    audio = samples.audio_file(SPEECH[:RATE], RATE)
    greedy = ask(written(tmp_path, "transcribe"), audio=audio)["text"]
    texts = []
    for threshold in (100, 0.01):
        setting = f"tasks.transcribe.generation={{temperature: [0, 50], compression_ratio_threshold: {threshold}}}"
        texts.append(ask(written(tmp_path, "transcribe", setting), audio=audio)["text"])
    assert texts[0] == greedy != texts[1]


def test_whisper_says_its_language_and_refuses_one_that_it_lacks(tmp_path):
    save_whisper(tmp_path / "net")
    task, audio = written(tmp_path, "transcribe"), samples.audio_file(SPEECH[:RATE], RATE)
    assert {"a prompt", "a translation"} < {one.case.why for one in task.compare()}
    assert ask(task, audio=audio, language="German")["language"] == "de"
    with pytest.raises(InputError, match="language 'fr' is not among this model's: de en"):
        ask(task, audio=audio, language="fr")


def test_timestamps_follow_the_rules_of_transformers():
    config = transformers.GenerationConfig(**GENERATION)
    processor = transformers.WhisperTimeStampLogitsProcessor(config, begin_index=1)
    first = TOKEN["notimestamps"] + 1
    rules = WhisperTokens(0, TOKEN["endoftext"], None, first - 1, {}, {}, {}, [], latest_start=10)
    random = np.random.default_rng(0)
    for _ in range(20):
        new = []
        for scores in random.normal(0, 4, [12, first + TIMES]).astype(np.float32):
            expected = processor(torch.tensor([[0, *new]]), torch.tensor(scores[None]))[0]
            rules.keep_timestamps_in_order(new, scores)
            assert np.array_equal(scores, expected)
            new.append(int(scores.argmax()))


IDS = {"vocab_size": 259, "pad_token_id": 0, "eos_token_id": 1, "bos_token_id": 2, "decoder_start_token_id": 2}
MOONSHINE = {"hidden_size": 16, "intermediate_size": 16, "max_position_embeddings": 32, "initializer_range": 0.5} | {
    f"{half}_num_{key}": size
    for half in ("encoder", "decoder")
    for key, size in {"hidden_layers": 1, "attention_heads": 2}.items()
}
SPEECH_TO_TEXT = HALVES | {"d_model": 16, "conv_channels": 16, "max_target_positions": 32, "init_std": 0.5}


@pytest.mark.parametrize(
    ("kind", "extractor", "sizes"),
    [
        ("MoonshineForConditionalGeneration", transformers.Wav2Vec2FeatureExtractor(), MOONSHINE),
        ("Speech2TextForConditionalGeneration", transformers.Speech2TextFeatureExtractor(), SPEECH_TO_TEXT),
    ],
)
def test_other_speech_encoder_decoders_are_served(tmp_path, kind, extractor, sizes):
    save_model(tmp_path / "net", kind, byte_tokenizer(), extractor, **sizes, **IDS)
    assert list(drafted(tmp_path)["tasks"]) == ["transcribe"]
    task = written(tmp_path, "transcribe")
    assert any(not one.proves_nothing for one in task.compare())
    expected = pipeline_says(tmp_path / "net", SPEECH[:RATE], max_new_tokens=31, temperature=None)["text"].strip()
    assert ask(task, audio=samples.audio_file(SPEECH[:RATE], RATE))["text"] == expected != ""
    assert export(tmp_path / "builder.yaml", "net_decoder").record.level == "checked"
