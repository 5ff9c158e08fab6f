"""A job's chats see one date, on whichever day it resumes."""

import datetime
import json

import pytest
from chat_templates import TEMPLATES, say
from job_runs import responses, run_job, saved_numbers, write_lines

from samplepool import InvalidParameterError, Pool, SamplingParams
from samplepool.cluster.jobs import job as job_module
from samplepool.cluster.jobs.inputs.input_file import InputSpec
from samplepool.cluster.jobs.job import Job
from samplepool.cluster.model import chat_dates
from samplepool.cluster.pool import client_of
from samplepool.testing import make_tiny_model

HI = [say("user", "Hi")]
COUNT = 60
FLAGS = {"max_tokens": 8, "temperature": 0, "logprobs": 0}


@pytest.fixture(scope="module")
def dated_pool(tmp_path_factory):
    folder = make_tiny_model(tmp_path_factory.mktemp("dated"))
    (folder / "chat_template.jinja").write_text(TEMPLATES["llama"])
    with Pool(folder, chat_date=datetime.date(2001, 1, 1), max_num_seqs=2) as pool:
        yield pool


@pytest.fixture
def pin(dated_pool, monkeypatch):
    """Stands for starting the pool again with this `chat_date`. It begins with none."""

    def pin(date):
        monkeypatch.setattr(client_of(dated_pool).tokenizer.chat, "date", date)

    pin(None)
    return pin


@pytest.fixture
def run(dated_pool, pin, tmp_path, monkeypatch):
    """Run the job on that day, to its end or until it has saved a few more lines."""
    source = write_lines(tmp_path / "in", [{"messages": HI, "seed": 1}] * COUNT)
    monkeypatch.setattr(job_module, "_REPORT_SECONDS", 0)

    def run(today, stop=False):
        monkeypatch.setattr(chat_dates, "today", lambda: today)
        if not stop:
            run_job(dated_pool, source, tmp_path / "out", FLAGS)
            lines = responses((tmp_path / "out").read_bytes())
            return [line["response"]["body"]["choices"] for line in lines]
        enough = len(saved_numbers(tmp_path / "out")) + 3

        def interrupt(progress):
            if progress.done >= enough:
                raise KeyboardInterrupt

        with pytest.raises(KeyboardInterrupt):
            run_job(dated_pool, source, tmp_path / "out", FLAGS, on_progress=interrupt)
        assert len(saved_numbers(tmp_path / "out")) < COUNT

    return run


@pytest.fixture
def answer_on(dated_pool, tmp_path):
    def answer_on(date):
        line = {"messages": HI, "seed": 1, "chat_template_kwargs": {"chat_date": date}}
        target = tmp_path / f"out-{date}"
        run_job(dated_pool, write_lines(tmp_path / f"in-{date}", [line]), target, FLAGS)
        return responses(target.read_bytes())[0]["response"]["body"]["choices"]

    return answer_on


@pytest.fixture
def version_1(run, monkeypatch, tmp_path):
    """A job that was begun today with no stored date, as the first release began all."""
    today = datetime.date.today().isoformat()
    with monkeypatch.context() as patch:
        patch.setattr(job_module, "date_for_new_job", lambda _: None)
        patch.setattr(job_module, "add_missing_date", lambda *_: None)
        run(today, stop=True)
    assert stored(tmp_path)["version"] == 1
    return today


def stored(tmp_path):
    return json.loads((tmp_path / "out.job" / "job.json").read_text())


def test_a_pool_pins_the_date(dated_pool):
    [result] = dated_pool.chat(HI, SamplingParams(max_tokens=1))
    assert "Today Date: 01 Jan 2001" in result.prompt


def test_a_job_that_resumes_on_the_next_day_gives_equal_answers(run, answer_on, tmp_path):
    run("2030-05-06", stop=True)
    assert (stored(tmp_path)["version"], stored(tmp_path)["chat_date"]) == (2, "2030-05-06")
    assert run("2030-05-07") == [answer_on("2030-05-06")] * COUNT
    assert answer_on("2030-05-06") != answer_on("2030-05-07")


def test_a_job_keeps_the_pools_date_and_refuses_another(run, pin, answer_on, tmp_path):
    pin("2002-02-02")
    run("2030-05-06", stop=True)
    pin("2003-03-03")
    refusal = r'^chat_date: .* began with "2002-02-02", and now has "2003-03-03"'
    with pytest.raises(InvalidParameterError, match=refusal):
        run("2030-05-06")
    with (
        Job(InputSpec(str(tmp_path / "in")), tmp_path / "out", FLAGS) as job,
        pytest.raises(InvalidParameterError, match=refusal),
    ):
        job.open_pool({"chat_date": "2003-03-03"}, dict)  # Before a model loads.
    pin(None)
    assert run("2030-05-07") == [answer_on("2002-02-02")] * COUNT


def test_a_version_1_job_goes_on_with_the_day_of_its_saved_chats(
    version_1, run, answer_on, tmp_path, caplog
):
    manifest = stored(tmp_path)
    assert run("2090-05-07") == [answer_on(version_1)] * COUNT
    assert f"saved chats are from {version_1}, and the rest will see {version_1}" in caplog.text
    assert stored(tmp_path) == manifest


def test_a_version_1_job_keeps_a_date_that_it_is_given(
    version_1, run, pin, answer_on, tmp_path, caplog
):
    earlier = len(saved_numbers(tmp_path / "out"))
    pin("2002-02-02")
    run("2090-05-07", stop=True)
    assert "the rest will see 2002-02-02; for one date throughout, remove" in caplog.text
    pin(None)
    assert run("2090-05-08").count(answer_on("2002-02-02")) == COUNT - earlier

    (tmp_path / "out").unlink()  # That frees the name, for a job with a date of its own.
    assert run("2090-05-09") == [answer_on("2090-05-09")] * COUNT
    assert not list(tmp_path.glob("out.job/date-*"))


def test_a_job_whose_template_reads_no_date_stays_at_version_1(pool, tmp_path):
    run_job(pool, write_lines(tmp_path / "in", [{"messages": HI}]), tmp_path / "out", FLAGS)
    assert stored(tmp_path)["version"] == 1
    assert "chat_date" not in stored(tmp_path)
