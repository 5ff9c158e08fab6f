"""A prompt depends on its request and a date, and on no clock, locale or random number."""

import datetime
import locale
import pickle
import random
import time

import pytest
import yaml
from chat_templates import pretrained, say, template

from samplepool import InvalidParameterError
from samplepool.cluster.config import PoolConfig
from samplepool.cluster.model import chat_dates
from samplepool.cluster.model.prompts import encode_prompt
from samplepool.cluster.model.tokenizer import Tokenizer
from samplepool.cluster.openai.requests import read_request

HI = [say("user", "Hi")]
NOT_DATES = ["2024-02-30", "2024-2-3", "20240203", "today", "", 20240203, True]
NOT_DATES += ["2024-02-03T10:00", datetime.datetime(2024, 2, 3, 10)]


def test_a_requests_date_beats_a_jobs_which_beats_the_pools_which_beats_today(monkeypatch):
    assert datetime.date.today().strftime("%d %b %Y") in template("llama").render(HI, {})
    chat = template("llama")
    for today in ("2001-01-01", "2001-01-02"):
        monkeypatch.setattr(chat_dates, "today", lambda today=today: today)
        assert f"{today[-2:]} Jan 2001" in chat.render(HI, {"chat_date": None})

    chat = template("llama", "2002-02-02")
    assert "02 Feb 2002" in chat.render(HI, {})
    assert "03 Mar 2003" in chat.render(HI, {}, "2003-03-03")
    for own in ("2004-04-04", datetime.date(2004, 4, 4)):
        assert "04 Apr 2004" in chat.render(HI, {"chat_date": own}, "2003-03-03")
    assert "Date: Monday\n" in chat.render(HI, {"date_string": "Monday"})


def test_a_body_pins_its_date_and_a_tokenizer_keeps_the_pools_in_another_process(caplog):
    tokenizer = pickle.loads(pickle.dumps(Tokenizer(pretrained("gpt-oss"), "2002-02-02")))
    for variables, date in (({}, "2002-02-02"), ({"chat_date": "2004-04-04"}, "2004-04-04")):
        request = read_request({"messages": HI, "chat_template_kwargs": variables}, {})
        assert f"Date: {date}" in encode_prompt(request.prompt, tokenizer, 257, 2048).text
    assert caplog.messages == []


def test_the_option_is_text_or_a_date_as_yaml_gives_it():
    for text in ("chat_date: 2024-02-03", "chat_date: '2024-02-03'"):
        assert PoolConfig(**yaml.safe_load(text)).chat_date == "2024-02-03"
    assert PoolConfig(chat_date=None).chat_date is None


@pytest.mark.parametrize("value", NOT_DATES)
def test_what_is_not_a_date_is_refused(value):
    with pytest.raises(InvalidParameterError, match=r"^chat_date: should be a date as YYYY-MM-DD"):
        PoolConfig(chat_date=value)
    with pytest.raises(InvalidParameterError, match=r"^chat_template_kwargs: chat_date should"):
        template("llama").render(HI, {"chat_date": value})


def test_a_format_reads_as_the_c_librarys_at_midnight():
    rng = random.Random(0)
    directives = [f"%{letter}" for letter in "aAbBcCdDeFgGhHIjklmMnpPrRStTuUVwWxXyYzZf%"]
    directives += ["%-d", "%_m", "%^B", "%10a", "%Ey", "%Od", "年", " B"]
    assert locale.setlocale(locale.LC_TIME) == "C"
    for _ in range(2000):
        day = datetime.datetime(1970, 1, 1) + datetime.timedelta(rng.randrange(40_000))
        pattern = "".join(rng.choices(directives, k=3))
        assert chat_dates.format_date(day.date(), pattern) == day.strftime(pattern)


def test_the_time_of_day_and_the_zone_change_nothing(monkeypatch):
    chat = template("{{ strftime_now('%F %T.%f%Z%z %s') }} {{ messages[0].content }}", "1970-01-02")
    try:
        for zone in ("AAA+12", "BBB-14"):
            monkeypatch.setenv("TZ", zone)
            time.tzset()
            assert chat.render(HI, {}) == "1970-01-02 00:00:00.000000 86400 Hi"
    finally:
        monkeypatch.undo()
        time.tzset()


def test_names_do_not_come_from_the_locale():
    class GermanDate(datetime.date):
        def strftime(self, pattern):
            return super().strftime(pattern).replace("Monday", "Montag").replace("Dec", "Dez")

    text = chat_dates.format_date(GermanDate(2024, 12, 2), "%A %d %B, %c")
    assert text == "Monday 02 December, Mon Dec  2 00:00:00 2024"


def test_a_template_draws_no_random_number_and_prints_no_address(caplog):
    source = "{{ range(1000) | random }} {{ lipsum(2) }} {{ messages[0].items }} "
    chat = template(source + "{{ messages[0].content }}")
    expected = "0 Lorem ipsum dolor sit amet. <built-in method items of dict object> Hi"
    assert chat.render(HI, {}) == expected
    assert "`random`" in caplog.text
    pasted = "<function f at 0x7f00>"
    assert pasted in template("smol").render([say("user", pasted)], {})
