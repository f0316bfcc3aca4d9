"""Tables of texts, as `calibration` and `--data` take them."""

import json

import pytest

from triton_builder import InputError
from triton_builder.system.row_files import Data

TEXTS = ["one, two; three", 'a "quoted"\nline']
QUOTED = ['"one, two; three"', '"a ""quoted""\nline"']


def rows(folder, name, content, column=None, main="text"):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return [row for _, row in Data(folder / name, column).rows(main, ["query", "prompt_name", "messages"])]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", f"id,text\n1,{QUOTED[0]}\n2,{QUOTED[1]}\n"),
        ("a.CSV", f"\ufeffReviews, May\r\n\r\nid; Text ;\r\n1;{QUOTED[0]};\r\n;;\r\n2;{QUOTED[1]};\r\n3;;"),
        ("a.csv", f"sep=;\ntext;label\n{QUOTED[0]};1\n{QUOTED[1]};0"),
        ("a.csv", f"review\n{QUOTED[0]}\n{QUOTED[1]}\n"),
        ("a.tsv", f"text\tlabel\n{TEXTS[0]}\t1\n{QUOTED[1]}\t0\n"),
        ("a.json", json.dumps(TEXTS, indent=2)),
        ("a.json", json.dumps([{"id": 1, "text": text} for text in TEXTS])),
        ("a.json", "\n".join(json.dumps({"text": text}) for text in TEXTS)),
        ("a.jsonl", "\n\n".join(json.dumps({"text": text, "label": None}) for text in TEXTS)),
    ],
)
def test_a_table_gives_its_texts_however_it_was_saved(tmp_path, name, content):
    assert rows(tmp_path, name, content) == [{"text": text} for text in TEXTS]


def test_a_text_that_is_the_columns_name_is_no_header(tmp_path):
    assert rows(tmp_path, "a.csv", "sentence\nfirst\nText\nlast") == [
        {"text": one} for one in ("first", "Text", "last")
    ]


def test_a_csv_of_chats(tmp_path):
    assert rows(tmp_path, "a.csv", "id,messages\n1,[]", main="text_input") == [{"messages": "[]"}]


def test_a_named_column_and_those_of_other_inputs(tmp_path):
    assert rows(tmp_path, "a.csv", "Body,text,query\nb,t,q", column="body") == [{"text": "b", "query": "q"}]
    chat = [{"role": "user", "content": "Hi"}]
    assert rows(tmp_path, "a.jsonl", json.dumps({"messages": chat}), main="text_input") == [
        {"messages": json.dumps(chat)}
    ]


@pytest.mark.parametrize(
    ("name", "content", "said"),
    [
        ("a.csv", "title;body\na;b", "no column 'text', only 'title', 'body'"),
        ("a.json", '[{"title": "a", "body": "b"}]', "no column 'text', only 'title', 'body'"),
        ("a.csv", "id,type,content\n1,text,Hello\n2,link,See", "no column 'text', only 'id', 'type', 'content'"),
        ("a.csv", "text,text\na,b", "two of its columns"),
        ("a.csv", "text\none, two", "line 2 has 2 cells"),
        ("a.csv", 'text\n"open\nb', "a quote that does not close"),
        ("a.csv", "text\né".encode("cp1252"), "not UTF-8"),
        ("a.json", '{"data": ["a"]}', "not a JSON list"),
        ("a.jsonl", '{"text": "a"}\n{"text": ', "line 2 is not JSON"),
        ("a.jsonl", '{"text": {"en": "a"}}', "'text' is not a text"),
    ],
)
def test_an_ambiguous_or_broken_table_is_refused_with_its_cause(tmp_path, name, content, said):
    with pytest.raises(InputError, match=said):
        rows(tmp_path, name, content)
