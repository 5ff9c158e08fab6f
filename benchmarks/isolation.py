"""Whether one caller can harm the others: a healthy request beside each hostile input.

python benchmarks/isolation.py [NAME ...]

It starts `samplepool serve`, and kills it if it passes a cap on memory or time. It exits with 1 if
the slowest healthy request took over three times its quiet latency, if the memory of the server's
processes did not return, or if a hostile input got another answer than it should.
"""

import contextlib
import http.client
import json
import socket
import statistics
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import psutil
from huggingface_hub import hf_hub_download

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONTEXT = 65_536
MIB = 1 << 20
CHAT = "/v1/chat/completions"
TOKENIZE = "/tokenize"

MAX_RATIO = 3
MAX_KEPT_BYTES = 64 * MIB
MAX_GROWTH_BYTES = 3 << 30  # Over the quiet server's memory.
CASE_SECONDS = 90
HEALTHY_SECONDS = 25
SETTLE_SECONDS = 3
RETURN_SECONDS = 15

HEALTHY = {"prompt": "The bee", "seed": 1, "max_tokens": 24, "ignore_eos": True}
HEALTHY_WITH_SCHEMA = HEALTHY | {"structured_outputs": {"regex": "[a-z ]{400}"}}
HEALTHY_AND_LONG = HEALTHY | {"user": "a" * 200_000}  # As large a body as a long chat has.
LEFT = 0  # In place of a status: the client left, or the server closed the connection.


def post(body: dict | bytes, path: str = "/v1/completions", declared: int = 0) -> bytes:
    content = body if isinstance(body, bytes) else json.dumps(body).encode()
    head = f"POST {path} HTTP/1.1\r\nHost: test\r\nContent-Length: {declared or len(content)}"
    return f"{head}\r\n\r\n".encode() + content


@dataclass(frozen=True)
class Case:
    name: str
    requests: Callable[[], list[bytes]]  # Each goes on a connection of its own, all at once.
    statuses: tuple[int, ...]
    patience: float = CASE_SECONDS  # Seconds until their clients leave.
    healthy: tuple[dict, ...] = (HEALTHY,)


SCORED = {"prompt": list(range(1000, 1300)), "echo": True, "logprobs": 256}
LONG_WITH_LOGPROBS = {"prompt": "a", "n": 4, "max_tokens": 200, "ignore_eos": True, "logprobs": 256}
AMBIGUOUS = {"grammar": "start: a\na: a a | /[a-z ]/"}
BAD_AT_THE_END = ["a"] * 4095 + [""]


def slow_regex(number: int) -> bytes:
    return post({"prompt": "a", "structured_outputs": {"regex": "a?" * (30_000 + number)}})


CASES = [
    Case("12-mb-prompt", lambda: [post({"prompt": "word " * 2_400_000})], (400,)),
    Case("12-mb-word", lambda: [post({"prompt": "a" * 12_000_000})], (400,)),
    Case(
        "12-mb-chat",
        lambda: [
            post({"messages": [{"role": "user", "content": "a " * 60}] * 80_000}, CHAT),
        ],
        (400,),
    ),
    Case(
        "ambiguous-grammar",
        lambda: [
            post({"prompt": "a", "n": 16, "max_tokens": 400, "structured_outputs": AMBIGUOUS})
        ],
        (200, 400),
    ),
    Case(
        "slow-regexes",
        lambda: list(map(slow_regex, range(40))),
        (LEFT, 400),
        patience=2,
        healthy=(HEALTHY_WITH_SCHEMA, HEALTHY),
    ),
    Case("answer-too-large", lambda: [post(SCORED | {"n": 1024})] * 8, (400,)),
    Case("large-answer", lambda: [post(LONG_WITH_LOGPROBS)], (200,)),
    Case(
        "large-uploads",
        lambda: [post({"prompt": "", "user": "a" * 15 * MIB})] * 40,
        (400, 429),
        healthy=(HEALTHY, HEALTHY_AND_LONG),
    ),
    Case(
        "stalled-uploads",
        lambda: [post(b" " * 15 * MIB, declared=16 * MIB)] * 40,
        (LEFT, 429),
        patience=5,
        healthy=(HEALTHY, HEALTHY_AND_LONG),
    ),
    Case("long-lists", lambda: [post({"prompt": BAD_AT_THE_END})] * 4, (400,)),
    Case(
        "huge-lists",
        lambda: [post({"prompt": ["word " * 700] * 4096})] * 4,
        (400,),
        healthy=(HEALTHY, HEALTHY_AND_LONG),
    ),
    Case("million-ids", lambda: [post({"prompt": [1000] * 1_000_000})] * 4, (400,)),
    Case("million-lists", lambda: [post({"prompt": "", "metadata": [[]] * 500_000})] * 4, (400,)),
    Case("many-lists", lambda: [post({"prompt": "", "metadata": [[]] * 65_000})] * 16, (400,)),
    Case(
        "huge-logit-bias",
        lambda: [post({"prompt": "a", "logit_bias": dict.fromkeys(range(250_000), 1)})] * 4,
        (400,),
    ),
    Case("tokenize", lambda: [post({"prompt": "word " * 400_000}, TOKENIZE)] * 4, (200,)),
    Case("endless-header", lambda: [b"GET /health HTTP/1.1\r\nX: " + b"a" * 64 * MIB], (LEFT, 400)),
]


def exchange(port: int, request: bytes, patience: float) -> int:
    """The answer's status. Its body is read and dropped."""
    with (
        contextlib.suppress(OSError, http.client.HTTPException),
        socket.create_connection(("127.0.0.1", port), timeout=patience) as connection,
    ):
        connection.sendall(request)
        with http.client.HTTPResponse(connection) as response:
            response.begin()
            while response.read(MIB):
                pass
            return response.status
    return LEFT


class CappedServer:
    """A `samplepool serve`, which a thread kills when it passes `max_bytes` or `deadline`."""

    def __init__(self, model: Path, log: Path) -> None:
        with socket.create_server(("127.0.0.1", 0)) as listener:
            self.port = listener.getsockname()[1]
        command = [sys.executable, "-m", "samplepool", "serve", model, f"--port={self.port}"]
        # Blocks that the prefix cache keeps would look like memory that has not returned.
        command += [f"--kv-cache-tokens={CONTEXT}", "--no-enable-prefix-caching"]
        with log.open("w") as file:
            self.process = psutil.Popen(command, stderr=file)
        self.max_bytes = float("inf")
        self.deadline = time.monotonic() + 600
        self.peak_bytes = 0
        self.killed_for: str | None = None
        threading.Thread(target=self._watch, daemon=True).start()

    def is_running(self) -> bool:
        return self.process.poll() is None

    def memory(self) -> int:
        """What all its processes hold, less the files that they map."""
        total = 0
        for process in self._tree():
            with contextlib.suppress(psutil.Error):
                info = process.memory_info()
                total += info.rss - info.shared
        return total

    def latency(self, body: dict) -> float:
        request = post(body)
        started = time.perf_counter()
        status = exchange(self.port, request, HEALTHY_SECONDS)
        return time.perf_counter() - started if status == 200 else float("inf")

    def _tree(self) -> list[psutil.Process]:
        with contextlib.suppress(psutil.Error):
            return [self.process, *self.process.children(recursive=True)]
        return []

    def _watch(self) -> None:
        while self.is_running():
            self.peak_bytes = max(self.peak_bytes, self.memory())
            if self.peak_bytes > self.max_bytes or time.monotonic() > self.deadline:
                self.killed_for = "memory" if self.peak_bytes > self.max_bytes else "time"
                for process in self._tree():
                    with contextlib.suppress(psutil.Error):
                        process.kill()
            time.sleep(0.5)


def with_long_context(folder: Path) -> Path:
    """The model, with a context long enough that a huge prompt cannot be refused at a glance."""
    folder.mkdir()
    for name in ("model.safetensors", "tokenizer.json", "tokenizer_config.json"):
        (folder / name).symlink_to(hf_hub_download(MODEL, name))
    config = json.loads(Path(hf_hub_download(MODEL, "config.json")).read_text())
    (folder / "config.json").write_text(json.dumps(config | {"max_position_embeddings": CONTEXT}))
    return folder


@contextlib.contextmanager
def warm_server(model: Path, log: Path) -> Iterator[CappedServer]:
    server = CappedServer(model, log)
    try:
        while exchange(server.port, b"GET /ready HTTP/1.1\r\nHost: test\r\n\r\n", 5) != 200:
            if not server.is_running():
                sys.exit(log.read_text())
            time.sleep(0.5)
        # What is set up on first use stays for good: a grammar's process, templates and buffers.
        server.latency(HEALTHY_WITH_SCHEMA | {"n": 16, "logprobs": 256, "echo": True})
        exchange(server.port, post({"messages": [{"role": "user", "content": "a"}]}, TOKENIZE), 60)
        time.sleep(SETTLE_SECONDS)
        server.max_bytes = server.memory() + MAX_GROWTH_BYTES
        yield server
    finally:
        with contextlib.suppress(psutil.Error):
            server.process.terminate()
        server.process.wait()


def measure(server: CappedServer, case: Case) -> bool:
    """Print the case's line. Returns whether it passed."""
    server.deadline = time.monotonic() + CASE_SECONDS + 2 * HEALTHY_SECONDS + RETURN_SECONDS
    requests = case.requests()
    quiet = [statistics.median(server.latency(body) for _ in range(3)) for body in case.healthy]
    before = server.memory()
    server.peak_bytes = before

    def healthy_ratios() -> list[float]:
        return [
            server.latency(body) / usual for body, usual in zip(case.healthy, quiet, strict=True)
        ]

    with ThreadPoolExecutor(len(requests)) as threads:
        hostile = [threads.submit(exchange, server.port, one, case.patience) for one in requests]
        started = time.monotonic()
        ratios = healthy_ratios()
        while not all(future.done() for future in hostile):
            ratios += healthy_ratios()
        seconds = time.monotonic() - started
    ratios += healthy_ratios()  # Work may go on after its client has left.
    statuses = sorted({future.result() for future in hostile})

    deadline = time.monotonic() + RETURN_SECONDS
    time.sleep(SETTLE_SECONDS)
    while (after := server.memory()) > before + MAX_KEPT_BYTES and time.monotonic() < deadline:
        time.sleep(0.5)
    checks = {
        "latency": max(ratios) <= MAX_RATIO,
        "memory": after <= before + MAX_KEPT_BYTES,
        "status": set(statuses) <= set(case.statuses),
        f"killed for {server.killed_for}" if server.killed_for else "died": server.is_running(),
    }
    misses = [name for name, passed in checks.items() if not passed]
    print(
        f"{case.name:18} {quiet[0]:7.2f} {statistics.median(ratios):6.1f} {max(ratios):6.1f}",
        *(f"{size / MIB:6.0f}" for size in (before, server.peak_bytes, after)),
        f"{seconds:7.1f}  {statuses!s:11}",
        f"MISS: {', '.join(misses)}" if misses else "ok",
        flush=True,
    )
    return not misses


def main(names: list[str]) -> int:
    by_name = {case.name: case for case in CASES}
    if unknown := set(names) - by_name.keys():
        sys.exit(f"no case is called {min(unknown)}; there are {', '.join(by_name)}")
    waiting = [by_name[name] for name in names or by_name]
    passed = []
    print(f"{'':18} {'quiet':>7} {'latency ratio':>13} {'memory, MiB':>20}")
    print(f"{'':18} {'s':>7} median  worst before   peak  after seconds  statuses")
    with tempfile.TemporaryDirectory() as temporary:
        model = with_long_context(Path(temporary, "model"))
        while waiting:
            with warm_server(model, Path(temporary, "log")) as server:
                while waiting and server.is_running():
                    passed.append(measure(server, waiting.pop(0)))
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
