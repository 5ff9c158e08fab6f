import asyncio
import itertools
import time
from concurrent.futures import ThreadPoolExecutor

import aiohttp
import psutil
import pytest
from live_server import COMPLETIONS, ENDLESS, events, join, read_response
from processes import wait_until


def aborted(server):
    return server.metric("request_success_total", finished_reason="abort")


def test_500_streams_of_which_a_third_disconnect_leave_nothing_behind(tiny):
    asked = {"seed": 1, "max_tokens": 40, "ignore_eos": True}
    prompts = [f"Stream {number}" for number in range(500)]
    expected = tiny.answer(COMPLETIONS, {"prompt": prompts, **asked})["choices"]
    process, before = psutil.Process(tiny.process.pid), aborted(tiny)
    descriptors = process.num_fds()

    async def read(session, number, all_open):
        leaves = number % 3 == 0
        body = {"prompt": prompts[number], "stream": True, **asked}
        body |= {"max_tokens": 2000} if leaves else {}
        async with session.post(tiny.url + COMPLETIONS, json=body) as response:
            if not leaves:
                await all_open.wait()
                return join(events(await response.text()))["choices"][0]["text"]
            await all_open.wait()
            for _ in range(number % 4):  # Some leave while they are still queued.
                await response.content.readline()
            response.close()

    async def read_all():
        # All have one id, and yet none ends another's request.
        headers, all_open = {**tiny.headers, "X-Request-Id": "shared"}, asyncio.Barrier(500)
        connector = aiohttp.TCPConnector(limit=0)
        async with aiohttp.ClientSession(connector=connector, headers=headers) as session:
            return await asyncio.gather(*(read(session, n, all_open) for n in range(500)))

    texts = asyncio.run(read_all())
    assert texts == [choice["text"] if choice["index"] % 3 else None for choice in expected]
    tiny.wait_until_idle()
    assert aborted(tiny) - before == 167
    wait_until(lambda: process.num_fds() <= descriptors, 10)
    wait_until(lambda: tiny.log.count("id='shared'") == 500, 10)  # A handler logs as it ends.


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_frees_the_request_at_once(tiny, stream):
    before = aborted(tiny)
    with tiny.send(ENDLESS | {"stream": stream, "n": 2}):
        wait_until(lambda: tiny.metric("num_requests_running") == 2)
    tiny.wait_until_idle(5)  # It had 40 s to go.
    assert aborted(tiny) - before == 2


def test_a_reader_that_pauses_stalls_nobody_and_loses_nothing(tiny):
    # Some 9 MB, which is more than the system's buffers take.
    body = {"prompt": "a", "seed": 1, "max_tokens": 1000, "ignore_eos": True, "logprobs": 220}
    before = tiny.metric("request_success_total", finished_reason="length")
    with tiny.send(body | {"stream": True}, receive_buffer=1024) as connection:
        wait_until(lambda: tiny.metric("request_success_total", finished_reason="length") > before)
        expected = tiny.answer(COMPLETIONS, body)["choices"]
        assert join(events(read_response(connection)))["choices"] == expected


def test_a_reader_that_falls_far_behind_is_cut_off_and_told_why(tiny):
    body = {"prompt": "a", "n": 4, "max_tokens": 2000, "ignore_eos": True, "logprobs": 256}
    before = aborted(tiny)
    with tiny.send(body | {"stream": True}, receive_buffer=1024) as connection:
        wait_until(lambda: aborted(tiny) - before == 4)
        assert events(read_response(connection))[-1]["error"]["code"] == "slow_reader"


def test_heavy_requests_do_not_stall_a_stream(tiny):
    heavy = [
        (COMPLETIONS, {"prompt": [1] * 1_000_000}, 400),
        (COMPLETIONS, {"prompt": "a", "logit_bias": dict.fromkeys(range(250_000), 1)}, 400),
        (COMPLETIONS, {"prompt": "a" * 600, "prompt_logprobs": 256, "max_tokens": 0}, 200),
        (COMPLETIONS, {"prompt": "a", "structured_outputs": {"regex": "[ab]{9}"}}, 200),
        ("/tokenize", {"prompt": "word " * 400_000}, 200),
    ]
    moments = []
    with (
        tiny.http.stream("POST", COMPLETIONS, json=ENDLESS | {"stream": True}) as response,
        ThreadPoolExecutor(1) as thread,
    ):
        statuses = thread.submit(lambda: [tiny.post(*one[:2]).status_code for one in heavy])
        for _ in response.iter_lines():
            moments.append(time.monotonic())
            if statuses.done():
                break
    assert statuses.result() == [status for *_, status in heavy]
    longest = max(later - earlier for earlier, later in itertools.pairwise(moments))
    print(f"The longest gap was {longest:.2f} s in {moments[-1] - moments[0]:.1f} s")
    assert longest < (moments[-1] - moments[0]) / 4


def test_the_time_to_first_token_starts_before_the_body_has_come(tiny):
    def dawdling():
        yield b'{"prompt": '
        time.sleep(0.5)
        yield b'"a"}'

    before = tiny.metric("time_to_first_token_seconds_sum")
    assert tiny.http.post(COMPLETIONS, content=dawdling()).status_code == 200
    assert tiny.metric("time_to_first_token_seconds_sum") - before > 0.3
