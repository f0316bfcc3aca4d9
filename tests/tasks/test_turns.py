"""Requests take turns, in this process, where the order of their answers is certain."""

import collections
import dataclasses

import numpy as np
import pytest

from task_builds import save_talker, vectors
from tasks_in_process import ask, written
from tiny_transformers import save_sentence_encoder
from triton_builder import InputError
from triton_builder.core.cases import as_bytes
from triton_builder.tasks.in_process import Collected
from triton_builder.tasks.runtime.admission import DRAIN_VARIABLE, MAX_QUEUED_BYTES, Admission
from triton_builder.tasks.runtime.engine import STEPS_BETWEEN_SWEEPS, Engine
from triton_builder.tasks.runtime.interfaces import Unavailable
from triton_builder.tasks.runtime.request import Request, Usage
from triton_builder.tasks.runtime.rounds import Rounds


@pytest.fixture(scope="module")
def embed(tmp_path_factory):
    save_sentence_encoder((folder := tmp_path_factory.mktemp("embed")) / "net")
    return written(folder, "embed")


@pytest.fixture(scope="module")
def generate(tmp_path_factory):
    save_talker((folder := tmp_path_factory.mktemp("generate")) / "net")
    return written(folder, "generate")


def column(values):
    return as_bytes([[value] for value in values]) if isinstance(values[0], str | bytes) else np.int32(values)[:, None]


def sent(scheduler, **columns):
    reply = Collected()
    scheduler.add(Request({name: column(values) for name, values in columns.items()}, reply, Usage()))
    return reply


def steps_until_answered(scheduler, reply):
    steps = 0
    while not (reply.responses or reply.error):
        scheduler.step()
        steps += 1
    return steps


def test_one_text_is_answered_in_the_next_round(embed, encoder):
    rounds, texts = Rounds(embed.served), ["a word " * (number % 7) for number in range(256)]
    long = sent(rounds, text=texts)
    rounds.step()
    assert (steps_until_answered(rounds, sent(rounds, text=["b"])), long.responses) == (1, [])
    steps_until_answered(rounds, long)
    assert np.allclose(long.responses[0]["embedding"], vectors(encoder, *texts), atol=1e-5)


@pytest.mark.parametrize(("batch", "most_steps"), [(4, 1), (1, 12)])
def test_one_token_does_not_wait_for_the_rows_that_fill_the_batch(generate, batch, most_steps):
    task, prompts = generate.local.served, list("abcdefgh")
    engine = Engine(generate.local, dataclasses.replace(task.decoder, batch=batch), task.loop_for)
    long = sent(engine, text_input=prompts, max_tokens=[12], min_tokens=[12])
    engine.step()
    engine.step()
    assert steps_until_answered(engine, sent(engine, text_input=["x"], max_tokens=[1])) <= most_steps * 2 - 1
    steps_until_answered(engine, long)
    alone = [ask(generate, text_input=prompt, max_tokens=12, min_tokens=12)["text_output"] for prompt in prompts]
    assert [text.decode() for text in long.responses[0]["text_output"].flat] == alone


def test_clients_that_have_left_give_up_their_places_in_the_queue(generate):
    task = generate.local.served
    engine = Engine(generate.local, dataclasses.replace(task.decoder, batch=1), task.loop_for)
    sent(engine, text_input=["a"], max_tokens=[100], min_tokens=[100])
    asked = collections.Counter()
    for number in range(3):
        sent(engine, text_input=["b"]).is_wanted = lambda number=number: asked.update([number])
    for _ in range(STEPS_BETWEEN_SWEEPS):
        engine.step()
    assert asked == {0: 1, 1: 1, 2: 1}


def test_many_short_texts_share_a_batch_and_long_ones_keep_to_the_budget(embed):
    def turn(text):
        rounds = Rounds(embed.served)
        sent(rounds, text=[text] * 100)
        return len(rounds._take_turns())

    assert (turn("a"), turn("a " * 118)) == (64, 8)


@pytest.mark.parametrize(("call_cost", "rows"), [(1, 32), (16, 60)])
def test_a_batch_is_no_larger_than_a_calls_cost_makes_worthwhile(embed, call_cost, rows):
    task = type(embed.served)(embed.folder, None, 64, call_cost)
    batches = task.batches([{"input_ids": np.zeros(16)}] * 192)
    assert max(map(len, batches)) == rows


def test_the_rows_of_a_client_that_has_left_do_not_run(embed):
    rounds = Rounds(embed.served)
    reply = sent(rounds, text=["a"] * 256)
    rounds.step()
    reply.is_wanted = lambda: False
    rounds.step()
    assert (rounds.is_idle, reply.responses) == (True, [])


@pytest.mark.parametrize(
    ("columns", "said"),
    [
        ({"text": ["a", b"\xe9", "c"]}, "row 2 of 3: text is not UTF-8"),
        ({"text": ["a", "b", "c"], "dimensions": [1, 2]}, "3 of text and 2 of dimensions"),
        ({"text": ["a"] * 257}, "257 rows, and the limit is 256"),
        ({"text": [bytes(2**20)] * 33}, "bytes, and the limit is 33554432"),
    ],
)
def test_a_bad_request_names_its_row_or_its_limit(embed, columns, said):
    with pytest.raises(InputError, match=said):
        embed.answer({name: column(values) for name, values in columns.items()})


def test_a_decoding_task_names_its_bad_row(generate):
    with pytest.raises(InputError, match="row 2 of 2: the prompt has 300 tokens"):
        generate.answer({"text_input": column(["a", "b" * 300]), "max_tokens": column([2])})


def test_the_least_repetition_penalty_is_taken(generate):
    assert ask(generate, text_input="a", max_tokens=3, repetition_penalty=0.01)["text_output"] == "aaa"


def test_a_task_holds_only_so_much_and_nothing_new_once_it_stops(tmp_path, monkeypatch):
    monkeypatch.setenv(DRAIN_VARIABLE, str(tmp_path / "drain"))
    admission = Admission(2)

    def refusal(size):
        with pytest.raises(Unavailable) as caught, admission.holding(size):
            pass
        return str(caught.value)

    with admission.holding(MAX_QUEUED_BYTES - 1):
        assert "overloaded" in refusal(2)
        with admission.holding(1):
            assert "with 2 requests under way" in refusal(0)
    with admission.holding(MAX_QUEUED_BYTES):
        (tmp_path / "drain").write_text("stop")
    assert "stopping" in refusal(0)
