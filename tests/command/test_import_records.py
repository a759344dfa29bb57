"""Cutting a file into conversations, which needs no database."""

import io
import json
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from turnlog._tools.files import records
from turnlog._tools.files.conversation import parse
from turnlog._tools.files.records import read_records

ROWS = [{"id": name, "messages": [{"role": "user", "content": "é😀 ]}, {"}]} for name in "abc"]
LINES = [json.dumps(row, ensure_ascii=False) for row in ROWS]
LAYOUTS = {
    "lines": "\n".join(LINES) + "\n",
    "no last newline": "\n".join(LINES),
    "crlf and blank lines": "\r\n \r\n" + "\r\n\r\n".join(LINES),
    "files joined with their marks": "\n\ufeff".join(LINES),
    "array on one line": json.dumps(ROWS),
    "pretty array": json.dumps(ROWS, indent=2),
    "pretty objects": "\n".join(json.dumps(row, indent="\t") for row in ROWS),
}


def read(text, encoding="utf-8"):
    return list(read_records(io.BytesIO(text.encode(encoding))))


def outline(text):
    return [r.place if r.problem else json.loads(r.text)["id"] for r in read(text)]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_and_encoding_gives_the_same_records(layout, encoding):
    assert [json.loads(record.text) for record in read(LAYOUTS[layout], encoding)] == ROWS


@pytest.mark.parametrize("line", [0, 1, 2])
def test_a_line_cut_at_any_point_loses_no_other(line):
    expected = [f"line {line + 1}" if n == line else name for n, name in enumerate("abc")]
    for cut in range(1, len(LINES[line])):
        lines = [text[:cut] if n == line else text for n, text in enumerate(LINES)]
        assert outline("\n".join(lines)) == expected, cut


def test_a_line_that_closes_too_soon_is_not_taken_in_part():
    assert outline(f'{LINES[0]}, "more": 1}}\n{LINES[1]}') == ["line 1", "b"]


def test_a_damaged_item_of_a_pretty_array_loses_no_other():
    text = LAYOUTS["pretty array"].replace('"id": "b",', '"id": b,')
    assert outline(text) == ["a", "line 11, item 2", "c"]
    assert read(text)[1].problem == (
        "not JSON: expecting value at line 12, column 11; skipped to the end of line 19"
    )


def test_an_array_that_was_cut_between_items_is_reported():
    assert read(f"[{LINES[0]},")[1].problem == "the file ends before its array does"


def test_memory_does_not_grow_with_an_array_on_one_line():
    source = io.BytesIO(json.dumps([{"messages": ["x" * 1000]}] * 10_000).encode())
    tracemalloc.start()
    try:
        assert sum(record.problem is None for record in read_records(source)) == 10_000
        assert tracemalloc.get_traced_memory()[1] < 1_000_000
    finally:
        tracemalloc.stop()


VALUES = st.recursive(
    st.none() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=8,
)


@settings(derandomize=True, database=None, deadline=None, max_examples=100)
@given(st.lists(VALUES, min_size=1, max_size=4), st.integers(64, 200), st.sampled_from([None, 1]))
def test_a_message_keeps_its_text_wherever_a_chunk_ends(values, chunk, indent):
    texts = [json.dumps({"content": value}, indent=indent) for value in values]
    row = f'{{ "messages" : [ {" , ".join(texts)} ] }}'
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(records, "_CHUNK", chunk)
        found = read(f"[{row},{row}]") + read(f"{row}\n{row}")
    assert [
        [e.message for e in parse(record, lambda _, usual: usual).entries] for record in found
    ] == [texts] * 4
