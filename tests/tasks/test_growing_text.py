"""A text that is decoded after each token equals the whole text, and costs no more for being long."""

import random

import pytest

from tiny_transformers import byte_tokenizer, word_pieces
from triton_builder.tasks.runtime.growing_text import WINDOW, GrowingText

WORDS = ["the", "keeper", "lit", "it", ",", ".", "?", "Köln", "東京", "🌍", "</s>", "[SEP]", "  "]


@pytest.mark.parametrize("tokenizer", [byte_tokenizer(), word_pieces(clean_up_tokenization_spaces=True)])
@pytest.mark.parametrize("seed", range(3))
def test_it_spells_what_the_whole_decoding_does(tokenizer, seed):
    def whole(tokens):
        return tokenizer.decode(tokens, skip_special_tokens=True)

    def counted(tokens):
        lengths.append(len(tokens))
        return whole(tokens)

    lengths, growing = [], GrowingText(counted)
    tokens = tokenizer(" ".join(random.Random(seed).choices(WORDS, k=150)), verbose=False).input_ids
    for end in range(1, len(tokens)):
        assert growing.of(tokens[:end]) == whole(tokens[:end])
    assert max(lengths) < 4 * WINDOW < len(tokens)
