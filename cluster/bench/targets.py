"""What `serving.measure` can send to: a pool, or any OpenAI server."""

import asyncio
import json
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager
from typing import Any

import aiohttp

from samplepool.cluster import waiting
from samplepool.cluster.bench.serving import Stream, StreamEvent
from samplepool.cluster.client import PoolClient
from samplepool.cluster.errors import PoolError

_TIMEOUT = aiohttp.ClientTimeout(total=None, sock_connect=30, sock_read=3600)


@asynccontextmanager
async def pool_target(pool: PoolClient) -> AsyncIterator[Stream]:
    async def stream(prompt: list[int], fields: dict[str, Any]) -> AsyncIterator[StreamEvent]:
        params = pool.sampling_params(**fields)
        request = await asyncio.to_thread(pool.admit, {"prompt_token_ids": prompt}, params, None)
        async with aclosing(waiting.stream_async(pool, request)) as chunks:
            async for chunk in chunks:
                if chunk.error:
                    raise PoolError(chunk.error.message)
                yield StreamEvent(sum(len(output.token_ids) for output in chunk.outputs))

    yield stream


@asynccontextmanager
async def server_target(base_url: str, model: str, api_key: str | None) -> AsyncIterator[Stream]:
    url = base_url.rstrip("/").removesuffix("/v1") + "/v1/completions"
    headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
    fixed = {"model": model, "stream": True, "stream_options": {"include_usage": True}}

    async def stream(prompt: list[int], fields: dict[str, Any]) -> AsyncIterator[StreamEvent]:
        try:
            async with session.post(url, json={**fixed, **fields, "prompt": prompt}) as reply:
                if reply.status != 200:
                    raise PoolError(f"{url} says {reply.status}: {(await reply.text())[:300]}")
                async for event in _read_events(reply.content):
                    yield event
        except (aiohttp.ClientError, TimeoutError) as error:
            raise PoolError(f"{url} failed: {str(error) or type(error).__name__}") from error
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise PoolError(f"{url} does not stream as OpenAI's API does: {error!r}") from error

    unlimited = aiohttp.TCPConnector(limit=0)
    async with aiohttp.ClientSession(
        connector=unlimited, headers=headers, timeout=_TIMEOUT, read_bufsize=1 << 22
    ) as session:
        yield stream


async def _read_events(lines: aiohttp.StreamReader) -> AsyncIterator[StreamEvent]:
    """A chunk may hold several tokens, so they are counted from the usage at the end."""
    usage = None
    async for line in lines:
        if not line.startswith(b"data:"):
            continue
        data = line.removeprefix(b"data:").strip()
        if data == b"[DONE]":
            continue
        chunk = json.loads(data)
        if chunk.get("error"):
            raise PoolError(json.dumps(chunk["error"])[:300])
        usage = chunk.get("usage") or usage
        if chunk.get("choices"):
            yield StreamEvent(tokens=0)
    if usage is None:
        raise PoolError("the stream ended without its usage")
    yield StreamEvent(int(usage["completion_tokens"]), is_output=False)
