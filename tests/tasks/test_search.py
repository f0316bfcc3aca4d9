"""The runtime's choice of tokens, against transformers' own logits processors and searches."""

import json

import numpy as np
import pytest
import torch
import transformers

from helpers import export
from tasks_in_process import ask, drafted, written
from tiny_transformers import SIZES, byte_tokenizer, greedy_text, save_generator
from triton_builder import InputError
from triton_builder.core.cases import as_bytes
from triton_builder.tasks.runtime.generation import Generation

VOCABULARY, EOS = 12, 1
PROCESSORS = [
    ({"repetition_penalty": 1.7}, transformers.RepetitionPenaltyLogitsProcessor(1.7)),
    ({"no_repeat_ngram_size": 1}, transformers.NoRepeatNGramLogitsProcessor(1)),
    ({"no_repeat_ngram_size": 3}, transformers.NoRepeatNGramLogitsProcessor(3)),
    ({"bad_words_ids": [[3], [2, 4], [EOS]]}, transformers.NoBadWordsLogitsProcessor([[3], [2, 4], [EOS]], EOS)),
    ({"min_length": 5}, transformers.MinLengthLogitsProcessor(5, EOS)),
    ({"min_new_tokens": 3}, transformers.MinNewTokensLengthLogitsProcessor(1, 3, EOS)),
    ({"forced_bos_token_id": [7]}, transformers.ForcedBOSTokenLogitsProcessor(7)),
    ({"forced_eos_token_id": [EOS]}, transformers.ForcedEOSTokenLogitsProcessor(10, EOS)),
    ({"suppress_tokens": [2, 99]}, transformers.SuppressTokensLogitsProcessor([2, 99])),
    ({"begin_suppress_tokens": [2]}, transformers.SuppressTokensAtBeginLogitsProcessor([2], 1)),
]
WARPERS = [
    ({"temperature": 0.4}, [transformers.TemperatureLogitsWarper(0.4)]),
    ({"top_k": 3}, [transformers.TopKLogitsWarper(3)]),
    ({"top_p": 0.6}, [transformers.TopPLogitsWarper(0.6)]),
    ({"min_p": 0.2}, [transformers.MinPLogitsWarper(0.2)]),
    (
        {"temperature": 2.0, "top_k": 6, "top_p": 0.8},
        [
            transformers.TemperatureLogitsWarper(2.0),
            transformers.TopKLogitsWarper(6),
            transformers.TopPLogitsWarper(0.8),
        ],
    ),
]
LLAMA = SIZES | {"max_position_embeddings": 64, "initializer_range": 0.3}
T5 = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2, "decoder_start_token_id": 0}
MANY_ENDS = {"eos_token_id": [1, *range(9, 259, 16)]}
PROMPTS = ["The harbour", "a", "Fog came in at dusk"]


@pytest.mark.parametrize(("settings", "processor"), PROCESSORS, ids=[str(one) for one, _ in PROCESSORS])
def test_each_setting_changes_the_scores_as_its_processor_does(settings, processor):
    random, generation = np.random.default_rng(0), Generation(eos_token_id=[EOS], **settings)
    for count in [*range(9)] * 5:
        new, scores = random.integers(2, 5, count).tolist(), random.normal(size=VOCABULARY).astype(np.float32)
        expected = processor(torch.tensor([[0, *new]]), torch.tensor(scores[None]))[0]
        generation.adjust(scores, [0], new, 9)
        assert np.allclose(scores, expected)


@pytest.mark.parametrize(("settings", "warpers"), WARPERS, ids=[str(one) for one, _ in WARPERS])
def test_sampling_draws_from_the_distribution_of_its_warpers(settings, warpers):
    for scores in np.random.default_rng(0).normal(size=[20, VOCABULARY]).astype(np.float32):
        expected = transformers.LogitsProcessorList(warpers)(None, torch.tensor(scores[None])).softmax(-1)[0]
        tokens, tempered = Generation(**settings).candidates(scores)
        chances = np.zeros(VOCABULARY)
        chances[tokens] = torch.tensor(tempered).softmax(-1)
        assert np.allclose(chances, expected, atol=1e-6)


@pytest.mark.parametrize(
    "generation",
    [
        {"num_beams": 4},
        {"num_beams": 3, "length_penalty": 2.0, "early_stopping": True},
        {"num_beams": 2, "length_penalty": 0.5, "early_stopping": "never", "no_repeat_ngram_size": 2},
        {"num_beams": 3, "length_penalty": -1.0, "repetition_penalty": 1.5, "renormalize_logits": True},
    ],
    ids=str,
)
@pytest.mark.parametrize(("kind", "sizes"), [("LlamaForCausalLM", LLAMA), ("T5ForConditionalGeneration", T5)])
def test_beam_search_finds_the_text_of_generate(tmp_path, kind, sizes, generation):
    original = save_generator(tmp_path / "net", kind, generation | MANY_ENDS, **sizes)
    task = written(tmp_path, "generate")
    expected = [greedy_text(*original, prompt, 14) for prompt in PROMPTS]
    rows = {"text_input": as_bytes([[prompt] for prompt in PROMPTS]), "max_tokens": np.full([3, 1], 14, np.int32)}
    assert [text.decode() for text in task.answer(rows)["text_output"].flat] == expected


def test_beams_of_different_requests_share_steps(tmp_path):
    save_generator(tmp_path / "net", "LlamaForCausalLM", {"num_beams": 3}, **LLAMA)
    task, rows = written(tmp_path, "generate"), []
    assert task.compare()
    task.reference.listeners.append(lambda _, inputs: rows.append(len(inputs["input_ids"])))
    task.answer({"text_input": as_bytes([["a"], ["bcd"]]), "max_tokens": np.full([2, 1], 5, np.int32)})
    assert max(rows) == 6
    with pytest.raises(InputError, match="has num_beams: 3, and the max of the decoder's batch is 2"):
        written(tmp_path, "generate", "dims.batch.max=2")


def test_texts_beyond_the_budget_wait_and_keep_their_tokens(tmp_path):
    original = save_generator(tmp_path / "net", "LlamaForCausalLM", **LLAMA)
    task, sizes = written(tmp_path, "generate", "dims.past.budget=64"), []

    def note(_, inputs):
        sizes.append(len(inputs["past"]) * (inputs["past"].shape[2] + inputs["recent"].shape[2]))

    task.reference.listeners.append(note)
    answer = task.answer(
        {"text_input": as_bytes([[one] for one in PROMPTS]), "max_tokens": np.full([3, 1], 30, np.int32)}
    )
    assert [text.decode() for text in answer["text_output"].flat] == [
        greedy_text(*original, one, 30) for one in PROMPTS
    ]
    assert 48 < max(sizes) <= 64


def test_the_config_sets_the_length_and_the_answer_says_why_it_ended(tmp_path):
    save_generator(tmp_path / "net", "LlamaForCausalLM", {"max_length": 9, "suppress_tokens": [1]}, **LLAMA)
    task = written(tmp_path, "generate")
    whole = ask(task, text_input="abc", return_num_output_tokens=True)
    assert (whole["num_output_tokens"], whole["finish_reason"]) == (6, "length")
    assert "the length that its config sets" in [one.case.why for one in task.compare()]
    ending = written(tmp_path, "generate", f"tasks.generate.generation={{eos_token_id: {list(range(259))}}}")
    assert ask(ending, text_input="abc")["finish_reason"] == "stop"


def test_a_request_may_sample_where_the_config_has_no_temperature(tmp_path):
    original = save_generator(tmp_path / "net", "LlamaForCausalLM", **LLAMA)
    task = written(tmp_path, "generate", "tasks.generate.generation={do_sample: true, temperature: 0}")
    greedy = greedy_text(*original, "abc", 9)
    assert ask(task, text_input="abc", max_tokens=9)["text_output"] == greedy
    assert ask(task, text_input="abc", max_tokens=9, top_p=0.99, seed=1)["text_output"] != greedy
    assert ask(task, text_input="abc", max_tokens=9, repetition_penalty=0.01)["finish_reason"]


@pytest.mark.parametrize(
    ("setting", "said"),
    [
        ("num_beams: 2.5", "num_beams must be a whole number"),
        ("repetition_penalty: 0", "repetition_penalty must be from 0.01 to 100"),
        ("max_new_tokens: -1", "max_new_tokens must be at least 0"),
    ],
)
def test_a_setting_outside_its_range_is_refused(tmp_path, setting, said):
    save_generator(tmp_path / "net", "LlamaForCausalLM", **LLAMA)
    with pytest.raises(InputError, match=said):
        written(tmp_path, "generate", f"tasks.generate.generation={{{setting}}}")


def test_a_special_token_may_be_a_stop_string(tmp_path):
    generation = {"stop_strings": ["<s>"], "forced_bos_token_id": 2}
    save_generator(tmp_path / "net", "LlamaForCausalLM", generation, **LLAMA)
    task = written(tmp_path, "generate")
    answer = ask(task, text_input="a", max_tokens=9, return_num_output_tokens=True)
    assert (answer["text_output"], answer["num_output_tokens"], answer["finish_reason"]) == ("", 1, "stop")
    assert task.compare()


def test_a_chat_that_arrives_rendered_gets_one_first_token(tmp_path):
    save_generator(tmp_path / "net", "LlamaForCausalLM", **LLAMA)
    byte_tokenizer(add_bos_token=True, chat_template="<s>{{ messages[0].content }}").save_pretrained(tmp_path / "net")
    task, options = written(tmp_path, "generate"), {"max_tokens": 5, "return_num_input_tokens": True}
    requests = [
        {"text_input": "ab"},
        {"text_input": "<s>ab"},
        {"messages": json.dumps([{"role": "user", "content": "ab"}])},
    ]
    answers = [ask(task, **request, **options) for request in requests]
    assert {(one["text_output"], one["num_input_tokens"].item()) for one in answers} == {(answers[0]["text_output"], 3)}


RECURRENT = {
    "MambaForCausalLM": {"hidden_size": 16, "num_hidden_layers": 2, "state_size": 4, "initializer_range": 0.5},
    "Lfm2ForCausalLM": LLAMA | {"num_key_value_heads": 2, "layer_types": ["conv", "full_attention"]},
    "Qwen3NextForCausalLM": LLAMA
    | {"num_key_value_heads": 2, "head_dim": 8, "layer_types": ["linear_attention", "full_attention"]}
    | {"mlp_only_layers": [0, 1], "linear_key_head_dim": 4, "linear_value_head_dim": 4}
    | {"linear_num_key_heads": 2, "linear_num_value_heads": 2},
    "FalconH1ForCausalLM": LLAMA
    | {"num_key_value_heads": 2, "mamba_d_ssm": 16, "mamba_n_heads": 2, "mamba_d_head": 8, "mamba_d_state": 4}
    | {"mamba_chunk_size": 8},
}


@pytest.mark.parametrize("kind", RECURRENT)
def test_a_decoder_with_recurrent_layers_exports_and_generates(tmp_path, kind):
    original = save_generator(tmp_path / "net", kind, {"num_beams": 2}, **RECURRENT[kind])
    assert "state" in drafted(tmp_path)["models"]["net"]["inputs"]
    answer = written(tmp_path, "generate").answer(
        {"text_input": as_bytes([[one] for one in PROMPTS]), "max_tokens": np.full([3, 1], 8, np.int32)}
    )
    assert [text.decode() for text in answer["text_output"].flat] == [greedy_text(*original, one, 8) for one in PROMPTS]
    assert export(tmp_path / "builder.yaml", "net").record.level == "checked"


def test_rotary_frequencies_that_change_with_the_length_are_refused_by_name_and_hold_below_it(tmp_path):
    rope = {
        "rope_type": "longrope",
        "rope_theta": 100.0,
        "short_factor": [1.0] * 4,
        "long_factor": [1.0, 2.0, 4.0, 8.0],
    }
    settings = {"rope_parameters": rope, "original_max_position_embeddings": 32}
    save_generator(tmp_path / "net", "Phi3ForCausalLM", **LLAMA, **settings)
    drafted(tmp_path)
    with pytest.raises(InputError, match="with rope_type longrope") as caught:
        export(spec := tmp_path / "builder.yaml", "net")
    assert caught.value.fix == "Lower the max of the dim 'past' to 31."
    spec.write_text(spec.read_text().replace("opt: 32, max: 63", "opt: 16, max: 31"))
    assert [export(spec, name).record.level for name in ("net", "generate")] == ["checked"] * 2
