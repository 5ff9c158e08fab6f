"""What people leave in and around their requests gives the clean result, or is named."""

import csv
import gzip
import io
import json
import random
import tracemalloc
from contextlib import ExitStack

import pyarrow
import pytest
from pyarrow import parquet

from samplepool import InvalidParameterError
from samplepool.cluster.jobs.inputs import entries, json_requests
from samplepool.cluster.jobs.inputs.input_file import InputFile, InputSpec

CHAT = {"messages": [{"role": "system", "content": "}]"}, {"role": "user", "content": '"{\\'}]}
BATCH = {"custom_id": "q", "url": "/v1/completions", "body": {"prompt": [1, 2], "stop": ["#"]}}
REQUESTS = [{"prompt": "Café", "n": 2}, CHAT, BATCH]
LINES = "".join(f"{json.dumps(request)}\n" for request in REQUESTS)
STRAY_QUOTES = ['"To be', "middle", 'A nail of 5"']


class Result:
    def __init__(self, source, warnings):
        self.identity = source.identity
        self.warnings = warnings
        self.by_number = {entry.number: fields_of(entry.content) for entry in source.entries()}
        self.places = [entry.place for entry in source.entries()]
        self.requests = list(self.by_number.values())
        self.prompts = [isinstance(x, dict) and x.get("prompt") for x in self.requests]
        assert source.total == len(self.requests)


def fields_of(content):
    """The entry's fields, or its problem as text."""
    try:
        return json.loads(content) if isinstance(content, str) else content.problem
    except AttributeError:
        return content
    except ValueError:
        return "is not one JSON object"


@pytest.fixture
def read(tmp_path, caplog):
    def read(name, content, *begun_with, **options):
        caplog.clear()
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        with ExitStack() as cleanup:
            source = InputFile(InputSpec(str(tmp_path / name), **options), cleanup, *begun_with)
            return Result(source, "\n".join(caplog.messages))

    return read


@pytest.mark.parametrize(
    ("name", "header", "row"),
    [
        ("a.tsv", "prompt", "{}"),
        ("a.csv", "prompt", "{}"),
        ("a.tsv", "prompt\tn", "{}\t1"),
        ("a.tsv", "n\tprompt", "1\t{}"),
        ("a.csv", "prompt,n", "{},1"),
        ("a.csv", "n;prompt;top_k", "1;{};2"),
    ],
)
def test_stray_quotes_that_join_rows_are_named_and_can_be_kept(read, name, header, row):
    table = "\n".join([header, *map(row.format, STRAY_QUOTES)])
    assert "Line 2 of the input" in (warnings := read(name, table).warnings)
    assert "opens a quote" in warnings
    assert "--no-input-quotes" in warnings
    plain = read(name, table, quotes=False)
    assert (plain.prompts, plain.warnings) == (STRAY_QUOTES, "")
    quoted = read(name, table, quotes=True)
    assert (len(quoted.prompts), quoted.warnings) == (1, "")
    assert quoted.identity != plain.identity


def test_a_pair_of_quotes_between_stray_ones_does_not_hide_them(read):
    assert "opens a quote" in read("a.tsv", 'prompt\n"To be\nprint("")\nA nail of 5"').warnings


def test_quotes_that_would_alter_a_row_are_named(read):
    result = read("a.tsv", 'prompt\tn\n"Hello"\t1\n"Hi" she said\t1\n5" nail\t1\n')
    assert "'\"Hello\"\\t1', loses the quotes" in result.warnings
    assert "a quote is not closed" in result.requests[1]
    assert result.prompts[2] == '5" nail'
    with pytest.raises(InvalidParameterError, match=r"line 2 is not closed.*--no-input-quotes"):
        read("a.tsv", 'prompt\n"To be\nor not\n')
    with pytest.raises(InvalidParameterError, match="input_quotes: applies to CSV"):
        read("a.jsonl", LINES, quotes=False)


def test_what_pythons_csv_module_writes_is_read_back(read):
    rng = random.Random(0)
    for _ in range(150):
        prompts = ["".join(rng.choices('ab ,;|\t"\n', k=6)) + "c" for _ in range(4)]
        quoting = rng.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
        writer = csv.writer(text := io.StringIO(), delimiter=rng.choice(",;\t"), quoting=quoting)
        writer.writerows([["id", "prompt"], *enumerate(prompts)])
        result = read("a.csv", text.getvalue())
        assert result.prompts == prompts
        assert "input_reading" not in result.identity
        assert quoting != csv.QUOTE_ALL or not result.warnings


@pytest.mark.parametrize(
    ("name", "content", "named"),
    [
        ("a.csv", "prompt,n\na,1\nb,2\nTotal,3\n", "Line 4 of the input, 'Total', is a row of tot"),
        ("a.csv", "prompt;cost\na;0,1\nb;0,2\n\nGrand total:;0,30\n", "totals"),
        ("a.csv", "custom_id,prompt,n\nx,a,1\ny,b,2\nTOTAL,,\n", "totals"),
        ("a.csv", "prompt,n\na,1\nb,2\n```\n", "Line 4 of the input, '```', is a Markdown fence"),
        ("a.csv", "```csv\nprompt\na\nb\n```", "Markdown fence"),
        ("a.csv", "prompt,n\na,1\n Prompt ,N\nb,2\n", "second header"),
        ("a.csv", "| prompt | n |\n|:---|---:|\n| a      | 1 |\n| b | 2 |\n", "dividing line"),
        ("a.csv", "id,prompt\n1,a\n2,b\n(2 rows)\n", "footer"),
        ("a.txt", "```text\na\nb\n```\n", "Markdown fence, and is skipped (2 in all)"),
        ("a.jsonl", '```json\n{"prompt": "a"}\n{"prompt": "b"}\n```\n', "Markdown fence"),
        ("a.jsonl", '# Mine\n{"prompt": "a"}\n// {"prompt": "c"}\n{"prompt": "b"}', "a comment"),
    ],
)
def test_what_is_surely_no_request_is_skipped_and_named(read, name, content, named):
    result = read(name, content)
    assert result.prompts == ["a", "b"]
    assert named in result.warnings
    assert "is skipped" in result.warnings


@pytest.mark.parametrize(
    ("name", "content", "prompt", "named"),
    [
        ("a.csv", "prompt\na\nb\nTotal\n", "Total", "a row of totals"),
        ("a.csv", "prompt,n\na,1\nb,2\nTotal,1\n", "Total", "a row of totals"),
        ("a.csv", "prompt,temperature\na,0\nb,0.7\nSum:,0.7\n", "Sum:", "a row of totals"),
        ("a.csv", "prompt\na\nprompt\nb\n", "prompt", "a second header"),
        ("a.csv", "prompt\na\n```python\n", "```python", "a Markdown fence"),
        ("a.csv", "prompt\na\n(1 row)\n", "(1 row)", "a footer"),
        ("a.csv", "prompt,n\na,1\n,\nSource: us,\n", "Source: us", "a footer"),
        ("a.csv", "prompt,n\na,1\nConfidential\n", "Confidential", "a footer"),
        ("a.csv", "```\nprompt\na\n```\nAnything else?\n", "Anything else?", "after the table"),
        ("a.csv", "prompt,n\n#NAME?,1\n", "#NAME?", "a spreadsheet's error"),
        ("a.txt", "id\tPrompt\n1\ta\n", "id\tPrompt", "--input-format csv"),
        ("a.txt", '["a", "b"]', '["a", "b"]', "--input-format json"),
    ],
)
def test_what_may_be_no_request_is_run_and_named(read, name, content, prompt, named):
    result = read(name, content)
    assert prompt in result.prompts
    assert repr(prompt) in result.warnings
    assert named in result.warnings


def test_ordinary_rows_give_no_warning(read):
    table = 'prompt,n\nTotal recall,1\n"two\nlines",1\nshort\n"```\ncode\n```",2\nSum 1 + 1,4\nb,\n'
    result = read("a.csv", table)
    assert (len(result.prompts), result.warnings) == (6, "")


@pytest.mark.parametrize("last", ['[{"a": 1}]', '[{"a": 1}] means', '{"prompt": "x"}'])
def test_a_prompt_in_a_text_file_may_look_like_a_comment(read, last):
    prompts = ["# Explain this", "// Sort a list", last]
    result = read("a.txt", "\n".join(prompts))
    assert (result.prompts, result.warnings) == (prompts, "")


@pytest.mark.parametrize("table", ["prompt,\na,\nHi, you\n", "|prompt|\n|a|\n|Hi \\| you|\n"])
def test_the_rest_of_a_prompt_that_falls_under_no_name_is_named(read, table):
    warning = "Line 3 of the input, ' you', is in a column without a name, and is ignored"
    assert read("a.csv", table).warnings == warning
    assert read("a.csv", ",prompt\n0,pandas writes its index so\n").warnings == ""


@pytest.mark.parametrize("stop", ["['a', 'b']", "\\n", "NA"])
def test_a_stop_that_would_never_match_is_named(read, stop):
    assert repr(stop) in read("a.tsv", f"prompt\tstop\na\t{stop}\n").warnings


def test_parquet_values_that_were_spoiled_on_saving_are_named(read):
    columns = {"prompt": ["a", "b"], "seed": [5.0, float(2**60 + 1)], "stop": ["['a']", "."]}
    parquet.write_table(pyarrow.table(columns), file := io.BytesIO())
    stop, seed = read("a.parquet", file.getvalue()).warnings.splitlines()
    assert stop.startswith("Row 1 of the input, \"['a']\", is one string, not a list")
    assert seed.startswith("Row 2 of the input")
    assert "lost digits" in seed


def test_many_cases_make_one_short_and_printable_warning(read):
    warnings = read("a.jsonl", f"# \x1b[31m{'x' * 999}\n" * 500 + LINES).warnings
    assert warnings.endswith("(500 in all)")
    assert warnings.isprintable()
    assert len(warnings) < 200


@pytest.mark.parametrize(
    ("name", "content", "options"),
    [
        ("a.jsonl", "", {}),
        ("a.txt", "\ufeff \n\n", {}),
        ("a.csv", "", {"prompt_column": "q"}),
        ("a.csv", "prompt,n\n", {}),
        ("a.json", "[]", {}),
        ("a.jsonl.gz", gzip.compress(b"", mtime=0), {}),
    ],
)
def test_an_input_without_requests_is_named(read, name, content, options):
    result = read(name, content, **options)
    assert result.requests == []
    assert f"{name}' is empty" in result.warnings


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", "custom_id,prompt\n1,a\nprompt,custom_id\nb,2\n", "line 3 is a second header"),
        ("a.txt", "version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "git lfs pull"),
        ("a.txt", "{\\rtf1\\ansi\nHello}", "RTF"),
    ],
)
def test_a_file_that_would_be_misread_is_refused(read, name, content, cause):
    with pytest.raises(InvalidParameterError, match=cause):
        read(name, content)


@pytest.mark.parametrize("name", ["a.json", "a.jsonl", "a.txt", "a"])
def test_one_pretty_printed_request_is_one_request(read, name):
    for text in ('{\n  "prompt": "Hi"\n}\n', '{"prompt":\n "Hi"\n}'):
        assert read(name, text).by_number == {1: {"prompt": "Hi"}}
        assert read(name, text, format="json").by_number == {1: {"prompt": "Hi"}}


@pytest.mark.parametrize("indent", [None, 0, 2, "\t"])
@pytest.mark.parametrize("between", ["\n", ",\n", ""])
def test_requests_have_the_same_numbers_however_they_are_printed(read, indent, between):
    text = between.join(json.dumps(request, indent=indent) for request in REQUESTS)
    if indent is None and not between:
        assert read("a.json", text).requests == [
            f"is not one JSON object: a second follows column {len(json.dumps(REQUESTS[0]))}"
        ]
    else:
        assert read("a.json", text).by_number == dict(enumerate(REQUESTS, 1))


@pytest.mark.parametrize("around", ["```json\n{}\n```\n", "// Mine\n{}\n# The end"])
@pytest.mark.parametrize("indent", [None, 2])
def test_an_array_may_have_a_fence_or_comments_around_it(read, around, indent):
    assert read("a.json", around.format(json.dumps(REQUESTS, indent=indent))).requests == REQUESTS


@pytest.mark.parametrize(
    "broken", ['{\n  "prompt": "a"\n  "n": 1}\n', '{\n  "messages": [\n    {\n']
)
def test_a_broken_pretty_printed_request_is_one_error(read, broken):
    result = read("a.json", f"{broken}{json.dumps(CHAT, indent=2)}\n")
    problem, chat = result.requests
    assert (problem.endswith("in line 3"), chat) == (True, CHAT)
    assert result.places == ["line 1", "line 4"]


@pytest.mark.parametrize("form", ["{}\n", "[{}]"])
@pytest.mark.parametrize(
    ("text", "slip"),
    [
        ('{"prompt": "a", "stop": ["b", ]}', "a trailing comma before ]"),
        ('{\n  "prompt": "a",\n}', "a trailing comma before }"),
        ('{"prompt": "a"} // Mine', "a comment"),
        ('{\n  "prompt": "a",\n  # "n": 2,\n  "top_k": 1\n}', "a comment"),
        ("{'prompt': 'a'}", "quotes with '"),
        ("{“prompt”: “a”}", "quotes with “"),
    ],
)
def test_a_common_slip_in_json_is_named(read, form, text, slip):
    [problem] = read("a.json", form.format(text)).requests
    assert slip in problem


def test_a_row_without_a_prompt_is_named_before_the_job_starts(read):
    assert "'tokens', has nothing in" in read("a.csv", "prompt,max_tokens\n,tokens\na,1").warnings


def test_a_line_that_is_cut_anywhere_fails_alone(read):
    expected = dict(enumerate(REQUESTS * 2, 1))
    for line in LINES.splitlines():
        for end in range(1, len(line)):
            for broken in (line[:end], line[end:]):
                found = read("a.jsonl", f"{LINES}{broken}\n{LINES}", format="jsonl").by_number
                assert not isinstance(found.pop(4, None), dict)
                assert list(found) == [1, 2, 3, 5, 6, 7]
                assert list(found.values()) == list(expected.values())


def test_random_requests_are_split_as_the_json_module_wrote_them(read):
    rng = random.Random(1)

    def value(depth):
        kind = rng.randrange(3) if depth else 0
        if kind == 0:
            return "".join(rng.choices('"\\[]{},:#`\n é', k=3))
        items = [value(depth - 1) for _ in range(rng.randrange(3))]
        return items if kind == 1 else {value(0): item for item in items}

    for _ in range(200):
        requests = [{"prompt": value(0), "body": value(3)} for _ in range(3)]
        text = "\n".join(json.dumps(x, indent=rng.choice([None, 0, 1, 4])) for x in requests)
        assert read("a.jsonl", text).by_number == dict(enumerate(requests, 1))


def test_a_request_over_many_lines_has_the_limit_of_one_line(tmp_path, monkeypatch):
    for module in (entries, json_requests):
        monkeypatch.setattr(module, "MAX_LINE_CHARACTERS", 10_000)
    many_lines = json.dumps({"prompt": "a", "stop": ["x" * 2000] * 2000}, indent=2)
    one_long_line = json.dumps({"prompt": "x" * 20_000}, indent=2)
    never_closed = '{"messages": [\n' + f'  {{"prompt": "{"x" * 2000}"}}\n' * 2000
    (tmp_path / "a.json").write_text(f"{many_lines}\n{one_long_line}\n{never_closed}")
    with ExitStack() as cleanup:
        source = InputFile(InputSpec(str(tmp_path / "a.json")), cleanup)
        tracemalloc.start()
        cleanup.callback(tracemalloc.stop)
        found = [str(fields_of(entry.content))[:14] for entry in source.entries()]
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    assert found == ["is over 10000 "] * 2 + ["is not one JSO"] + ["{'prompt': 'xx"] * 2000


@pytest.mark.parametrize(
    ("name", "content", "first_prompts"),
    [
        ("a.csv", "prompt,n\na,1\nb,2\nTotal,3\n```\nc,1\n", ["a", "b", "Total", "```", "c"]),
        ("a.csv", "| prompt |\n| a |\n", [" a "]),
        ("a.txt", "```\na\n```\n", ["```", "a", "```"]),
        ("a.txt", '{\n"prompt": "a"\n}\n', ["{", '"prompt": "a"', "}"]),
        ("a.jsonl", '{\n"prompt": "a"\n}\n{"prompt": "b"}', [False, False, False, "b"]),
        ("a.jsonl", '# Mine\n{"prompt": "a"},\n{"prompt": "b"}', [False, False, "b"]),
    ],
)
def test_a_job_keeps_the_reading_that_it_began_with(read, name, content, first_prompts):
    new = read(name, content)
    assert new.identity["input_reading"] == 2
    assert read(name, content, new.identity).by_number == new.by_number
    old = read(name, content, {"input": new.identity["input"]})
    assert dict(zip(old.by_number, old.prompts, strict=True)) == dict(enumerate(first_prompts, 1))
    assert "input_reading" not in old.identity


@pytest.mark.parametrize("before", ["", '{"prompt":\n'])
@pytest.mark.parametrize("slip", ['{"prompt": "a",}', '{"prompt": "a"} {"prompt": "b"}'])
def test_a_resumed_job_words_its_error_lines_as_its_first_run_would(read, before, slip):
    content = f"{LINES}{before}{slip}\n"
    first = read("a.jsonl", content)
    assert first.requests[-1].startswith("is not one JSON object: ")
    assert read("a.jsonl", content, first.identity).by_number == first.by_number
