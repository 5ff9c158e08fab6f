"""The server reports a hit in the prefix cache as OpenAI's does."""

from live_server import COMPLETIONS, events

BLOCK = 32


def cached(body):
    return body["usage"]["prompt_tokens_details"]["cached_tokens"]


def test_usage_counts_cached_tokens_whole_and_streamed(tiny):
    prompts = [[token] * (2 * BLOCK + 5) for token in (201, 202)]
    body = {"prompt": prompts[0], "max_tokens": 2, "n": 2}
    assert [cached(tiny.answer(COMPLETIONS, body)) for _ in range(2)] == [0, 2 * BLOCK]
    assert cached(tiny.answer(COMPLETIONS, body | {"prompt": prompts})) == 2 * BLOCK
    stream = {"prompt": prompts, "stream": True, "stream_options": {"include_usage": True}}
    assert cached(events(tiny.post(COMPLETIONS, body | stream).text)[-1]) == 4 * BLOCK
