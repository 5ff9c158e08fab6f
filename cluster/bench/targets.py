"""What `serving.measure` can send to: a pool, or any OpenAI server."""

import asyncio
import json
from collections.abc import AsyncIterator
from contextlib import aclosing, asynccontextmanager
from typing import Any

import aiohttp

from samplepool.cluster import waiting
from samplepool.cluster.bench.serving import Chunk, Stream
from samplepool.cluster.client import PoolClient
from samplepool.cluster.errors import PoolError

_PATIENCE = aiohttp.ClientTimeout(total=None, sock_connect=30, sock_read=3600)


@asynccontextmanager
async def of_pool(pool: PoolClient) -> AsyncIterator[Stream]:
    async def stream(prompt: list[int], fields: dict[str, Any]) -> AsyncIterator[Chunk]:
        params = pool.sampling_params(**fields)
        request = await asyncio.to_thread(pool.admit, {"prompt_token_ids": prompt}, params, None)
        async with aclosing(waiting.stream_async(pool, request)) as chunks:
            async for chunk in chunks:
                if chunk.error:
                    raise PoolError(chunk.error.message)
                yield Chunk(sum(len(output.token_ids) for output in chunk.outputs))

    yield stream


@asynccontextmanager
async def of_server(base_url: str, model: str, api_key: str | None) -> AsyncIterator[Stream]:
    url = base_url.rstrip("/").removesuffix("/v1") + "/v1/completions"
    headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
    fixed = {"model": model, "stream": True, "stream_options": {"include_usage": True}}

    async def stream(prompt: list[int], fields: dict[str, Any]) -> AsyncIterator[Chunk]:
        try:
            async with session.post(url, json={**fixed, **fields, "prompt": prompt}) as reply:
                if reply.status != 200:
                    raise PoolError(f"{url} says {reply.status}: {(await reply.text())[:300]}")
                async for chunk in _chunks(reply.content):
                    yield chunk
        except (aiohttp.ClientError, TimeoutError) as error:
            raise PoolError(f"{url} failed: {str(error) or type(error).__name__}") from error
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise PoolError(f"{url} does not stream as OpenAI's API does: {error!r}") from error

    unlimited = aiohttp.TCPConnector(limit=0)
    async with aiohttp.ClientSession(
        connector=unlimited, headers=headers, timeout=_PATIENCE, read_bufsize=1 << 22
    ) as session:
        yield stream


async def _chunks(lines: aiohttp.StreamReader) -> AsyncIterator[Chunk]:
    """A chunk may hold several tokens, so they are counted from the usage at the end."""
    usage = None
    async for line in lines:
        if line.startswith(b"data:") and (data := line[5:].strip()) != b"[DONE]":
            event = json.loads(data)
            if event.get("error"):
                raise PoolError(json.dumps(event["error"])[:300])
            usage = event.get("usage") or usage
            if event.get("choices"):
                yield Chunk(0)
    if usage is None:
        raise PoolError("the stream ended without its usage")
    yield Chunk(int(usage["completion_tokens"]), is_output=False)
