"""Reading a job's input. None of this needs a pool."""

import csv
import gzip
import io
import json
import os
import sys
import tarfile
import threading
import tracemalloc
import zipfile
from contextlib import ExitStack

import pyarrow
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pyarrow import parquet

from samplepool import InvalidParameterError
from samplepool.cluster.jobs import disk_tables
from samplepool.cluster.jobs.inputs import text_files
from samplepool.cluster.jobs.inputs.entries import MAX_LINE_CHARACTERS
from samplepool.cluster.jobs.inputs.input_file import InputFile, InputSpec

PROMPTS = ["Café, s'il vous plaît", ' [1] "quoted"; 🐝 ', "back\\slash\\", "{a}\tb"]
ENTRIES = [{"prompt": prompt} for prompt in PROMPTS]
JSONL = "".join(f"{json.dumps(entry, ensure_ascii=False)}\n" for entry in ENTRIES)


def as_csv(rows, **dialect):
    csv.writer(text := io.StringIO(), lineterminator="\n", **dialect).writerows(rows)
    return text.getvalue()


def as_parquet(columns, **options):
    parquet.write_table(pyarrow.table(columns), file := io.BytesIO(), **options)
    return file.getvalue()


def contents(name, **options):
    """Each entry's fields, or its problem."""
    with ExitStack() as cleanup:
        source = InputFile(InputSpec(str(name), **options), cleanup)
        entries = list(source.entries())
    assert source.total == len(entries)
    assert [entry.number for entry in entries] == sorted({entry.number for entry in entries})
    return [plain(entry.content) for entry in entries]


def plain(content):
    try:
        return json.loads(content) if isinstance(content, str) else content
    except (ValueError, RecursionError):
        return "not JSON"


@pytest.fixture
def read(tmp_path):
    def read(name, content, **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return contents(tmp_path / name, **options)

    return read


TEXTS = {
    "a.jsonl": JSONL,
    "no-suffix": JSONL,
    "jsonl-by-content.txt": JSONL,
    "jsonl-by-content.csv": JSONL,
    "a.json": json.dumps(ENTRIES),
    "indented.jsonl": json.dumps(ENTRIES, indent=2, ensure_ascii=False) + "\n",
    "trailing-comma.json": "[\n" + JSONL.replace("\n", ",\n") + "]",
    "strings.json": json.dumps(PROMPTS),
    "a.TXT": "\n".join(PROMPTS) + "\n",
    "one-column.csv": as_csv([["prompt"], *zip(PROMPTS)]),
    "a.csv": as_csv([["id", "prompt"], *enumerate(PROMPTS)]),
    "a.tsv": as_csv([["id", "prompt"], *enumerate(PROMPTS)], delimiter="\t"),
    "excel.csv": "sep=;\nMy prompts;;\n;;\n"
    + as_csv([["", " Prompt ", ""], *enumerate(PROMPTS), ["", "", ""]], delimiter=";"),
}
SAVED = {
    "plain": str.encode,
    "windows": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "utf-16": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16 without a mark": lambda text: text.encode("utf-16-be"),
    "blank lines": lambda text: f"\n{text}".replace("\n", "\n \n").rstrip("\n").encode(),
    "no final newline": lambda text: text.removesuffix("\n").encode(),
    "gzip": lambda text: gzip.compress(text.encode("utf-16")),
}


@pytest.mark.parametrize("name", TEXTS)
def test_files_as_people_save_them_give_the_same_requests(read, name):
    for how, save in SAVED.items():
        assert read(name, save(TEXTS[name])) == ENTRIES, how
    assert read(f"{name}.gz", gzip.compress(TEXTS[name].encode())) == ENTRIES


@pytest.mark.parametrize("name", ["a.jsonl", "a.txt", "a"])
@pytest.mark.parametrize("first", ["oops", '{"prompt": "cut', 'ompt": "a"}', '[{"prompt": "a"}'])
def test_a_broken_first_line_does_not_change_the_format(read, name, first):
    assert read(name, f"{first}\n{JSONL}") == ["not JSON", *ENTRIES]


def test_prompts_that_resemble_another_format_do_not_change_it(read):
    code = "Explain this:\n{'body': 'Hi'}"
    expected = [{"prompt": code}, {"prompt": "b"}]
    assert read("a.csv", as_csv([["prompt"], [code], ["b"]])) == expected
    assert read("a.txt", f"{code}\nb") == [{"prompt": x} for x in [*code.splitlines(), "b"]]
    spanish = {"prompt": f"{'a' * 243} gustar el"}
    assert json.dumps(spanish).index("ustar ") == 257  # Where a tar archive has its mark.
    assert read("a.jsonl", json.dumps(spanish)) == [spanish]
    for kind in (tarfile.GNU_FORMAT, tarfile.PAX_FORMAT):
        with pytest.raises(InvalidParameterError, match="a tar archive"):
            read("a.jsonl", tarfile.TarInfo("a.jsonl").tobuf(kind) + JSONL.encode())


def test_a_stated_format_and_encoding_are_followed(read):
    assert read("a.jsonl", JSONL, format="text") == [{"prompt": x} for x in JSONL.splitlines()]
    old_excel = "prompt\ncafé\ntea\n".encode("cp1252")
    problem, tea = read("a.csv", old_excel)
    assert ("--input-encoding" in str(problem), tea) == (True, {"prompt": "tea"})
    assert read("a.csv", old_excel, encoding="cp1252") == [{"prompt": "café"}, tea]


def test_columns_give_the_fields_that_they_are_named_after(read, tmp_path):
    table = 'Question;answer;Max Tokens;top_p;custom_id;stop\n"two\r\nlines";x;5;0,5;007;["."]\nb\n'
    fields = {"max_tokens": "5", "top_p": "0.5", "custom_id": "007", "stop": ["."]}
    expected = [{"prompt": "two\nlines", **fields}, {"prompt": "b"}]
    assert read("a.csv", table, prompt_column="question") == expected
    with ExitStack() as cleanup:
        [note] = InputFile(
            InputSpec(str(tmp_path / "a.csv"), prompt_column="question"), cleanup
        ).notes
    assert note == "Columns used: Question, Max Tokens, top_p, custom_id, stop; ignored: answer"

    chat = [{"role": "user", "content": "Hi"}]
    table = as_parquet({"q": [chat, None], "answer": [1, 2], "seed": [None, 4]}, row_group_size=1)
    expected = [{"messages": chat, "seed": None}, {"prompt": None, "seed": 4}]
    assert read("no-suffix", table, prompt_column="q") == expected


@pytest.mark.parametrize("table", ["question,prompt\na,b\n", "prompt,question\nb,a\n"])
def test_the_named_prompt_column_beats_one_called_prompt(read, table):
    assert read("a.csv", table, prompt_column="question") == [{"prompt": "a"}]


def test_joined_tables_may_each_have_a_mark_and_a_header(read):
    for table in ("prompt,id\na,1\n", '"prompt","id"\na,1\n', "prompt\na\n"):
        assert read("a.csv", table.encode("utf-8-sig") * 2) == [{"prompt": "a"}] * 2


def test_parquet_cells_give_what_json_would(read):
    """A struct has the keys of all rows, so each row's has nulls for the others'."""
    chats = [[{"role": "user", "content": "Hi"}], [{"role": "user", "content": "Ho", "name": "x"}]]
    schema = {"type": "json_schema", "json_schema": {"schema": {"type": "integer"}}}
    bias = pyarrow.array([[(5, 1.5)], []], pyarrow.map_(pyarrow.int64(), pyarrow.float64()))
    columns = {"messages": chats, "response_format": [{"type": "json_object"}, schema]}
    columns |= {"logit_bias": bias, "stop": ['["a", "b"]', ""], "custom_id": ["", "b"]}
    first, second = read("a.parquet", as_parquet(columns))
    missing = dict.fromkeys(columns)
    fields = {"response_format": {"type": "json_object"}, "logit_bias": {5: 1.5}}
    assert first == missing | fields | {"messages": chats[0], "stop": ["a", "b"]}
    assert second == missing | {"messages": chats[1], "response_format": schema, "custom_id": "b"}


def test_a_bad_row_or_item_spoils_no_other(read):
    long = "x" * (MAX_LINE_CHARACTERS + 9)
    table = f'prompt,n\na, b,1\n"c" d,1\n{long},1\ne,1.000\nfine,1\n'
    *problems, last = read("a.csv", table)
    causes = ["3 cells", "not valid CSV", str(MAX_LINE_CHARACTERS)[:-1], "ambiguous"]
    assert [cause in str(x) for x, cause in zip(problems, causes, strict=True)] == [True] * 4
    assert last == {"prompt": "fine", "n": "1"}
    broken, overlong, last = read("a.json", f'[{{"prompt": a}}, "{long}", "fine"]')
    assert (broken, "is over" in str(overlong), last) == ("not JSON", True, {"prompt": "fine"})


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("prompts", "just\nwords\n", "--input-format"),
        ("a.json", json.dumps(ENTRIES)[:-9], "cut short, or item 4"),
        ("a.json", json.dumps(ENTRIES) * 2, "more text follows"),
        ("a.jsonl.gz", gzip.compress(JSONL.encode(), mtime=0)[:-12], "ended before"),
        ("a.csv", "question,answer\na,b\n", "--prompt-column; it starts with 'question,answer'"),
        ("a.csv", "kind,text\nprompt,Hi\nreply,Ho\n", "no column named 'prompt'"),
        ("a.csv", "prompt,Prompt\na,b\n", "two of its columns"),
        ("a.csv", 'prompt\nfine\n"open\nlost\n', "line 3 is not closed"),
        ("a.csv", b"PK\x03\x04rest", "workbook"),
        ("a.parquet", as_parquet({"q": ["a"], "r": ["b"]}), "its columns are q, r"),
        ("a.parquet", as_parquet({"prompt": ["a"]})[:-5], "as parquet"),
    ],
    ids=lambda value: value if isinstance(value, str) and "\n" not in value[:20] else "",
)
def test_a_file_that_could_be_misread_is_refused(read, name, content, cause):
    with pytest.raises(InvalidParameterError, match=cause):
        read(name, content)


def test_a_missing_package_is_named(read, monkeypatch):
    table = as_parquet({"prompt": ["a"]})
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(InvalidParameterError, match="pip install pyarrow"):
        read("a.parquet", table)
    with pytest.raises(InvalidParameterError, match="Protocol not known: nowhere"):
        contents("nowhere://a.jsonl")


def test_pipes_and_urls_are_read_like_files(tmp_path):
    table = as_parquet({"prompt": PROMPTS})
    os.mkfifo(pipe := tmp_path / "pipe")
    for content in (table, gzip.compress(JSONL.encode())):
        threading.Thread(target=pipe.write_bytes, args=[content], daemon=True).start()
        assert contents(pipe) == ENTRIES
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("in/a.parquet", table)
    assert contents(f"zip://in/a.parquet::file://{tmp_path}/a.zip") == ENTRIES


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.txt", "a.csv"])
def test_a_file_is_never_held_in_memory(tmp_path, name):
    prompts = [f"{number} {'word ' * 200}" for number in range(20_000)]
    whole = {
        "a.jsonl": lambda: "\n".join(json.dumps({"prompt": prompt}) for prompt in prompts),
        "a.json": lambda: json.dumps(prompts),
    }.get(name, lambda: "\n".join(["prompt"] * (name == "a.csv") + prompts))
    (tmp_path / name).write_text(whole())
    with ExitStack() as cleanup:
        tracemalloc.start()
        cleanup.callback(tracemalloc.stop)
        assert InputFile(InputSpec(str(tmp_path / name)), cleanup).total == len(prompts)
        assert tracemalloc.get_traced_memory()[1] < 2 << 20


def test_repeated_names_are_found_without_holding_the_names():
    with disk_tables.name_set() as names, ExitStack() as cleanup:
        tracemalloc.start()
        cleanup.callback(tracemalloc.stop)
        assert sum(names.add(f"id-{number % 30_000}") for number in range(40_000)) == 30_000
        assert tracemalloc.get_traced_memory()[1] < 100_000


JSON = st.recursive(
    st.none() | st.integers() | st.text('"\\[]{},\n aé'),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text('"\\],'), inner),
    max_leaves=6,
)


@given(st.lists(JSON, max_size=5), st.integers(1, 9), st.sampled_from([None, 1]))
def test_an_array_is_split_as_a_json_parser_splits_it(items, block, indent):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(text_files, "_BLOCK_CHARACTERS", block)
        entries = list(text_files.json_array(io.StringIO(f" \n{json.dumps(items, indent=indent)}")))
    expected = [{"prompt": item} if isinstance(item, str) else item for item in items]
    assert [plain(entry.content) for entry in entries] == expected


WHOLE = {name: text.encode() for name, text in TEXTS.items()}
WHOLE |= {"a.parquet": as_parquet({"prompt": PROMPTS}), "a.gz": gzip.compress(WHOLE["a.json"], 9)}
WHOLE |= {"wide.csv": TEXTS["a.csv"].encode("utf-16")}
EDITS = st.tuples(st.floats(0, 1), st.integers(0, 4), st.binary(max_size=4))


@settings(max_examples=600)
@given(name=st.sampled_from(sorted(WHOLE)), edits=st.lists(EDITS, min_size=1, max_size=4))
def test_a_damaged_file_is_read_or_refused_by_name(tmp_path, name, edits):
    content = bytearray(WHOLE[name])
    for where, length, new in edits:
        content[(start := int(where * len(content))) : start + length] = new
    (tmp_path / name).write_bytes(content)
    try:
        found = contents(tmp_path / name)
    except InvalidParameterError as error:
        found = error
    assert isinstance(found, list) or name in found.problem
