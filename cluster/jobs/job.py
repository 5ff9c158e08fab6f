"""A batch job: requests in, and a JSON line out for each, in order. A second run resumes it."""

import os
import time
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import ExitStack, closing, suppress
from typing import Any, Self, TypeVar

from samplepool.cluster.client import PoolClient
from samplepool.cluster.config import PoolConfig
from samplepool.cluster.errors import PoolError
from samplepool.cluster.jobs import lines as job_lines
from samplepool.cluster.jobs import manifest as settings
from samplepool.cluster.jobs.input_file import Input, Source
from samplepool.cluster.jobs.job_folder import Ledger
from samplepool.cluster.jobs.manifest import Manifest
from samplepool.cluster.jobs.progress import Tally
from samplepool.cluster.jobs.requests import admitted
from samplepool.cluster.jobs.submission import as_finished
from samplepool.cluster.outputs import RequestOutput
from samplepool.cluster.requests.grammar_validator import grammar_library
from samplepool.sampling.errors import InvalidParameterError
from samplepool.sampling.noise import random_seed

Opened = TypeVar("Opened")

PART_BYTES = 4 << 20
# Between these, a part for each hundredth of the time so far: a long job makes few files.
LEAST_PART_SECONDS, MOST_PART_SECONDS = 1.0, 30.0
_REPORT_SECONDS = 0.1


class Job:
    """Opens its files at once, so that a mistake is reported before a model is loaded.

    `defaults` fills in the sampling fields that a request leaves out.
    """

    def __init__(
        self,
        source: Input,
        target: str | os.PathLike[str],
        defaults: Mapping[str, Any],
        seed: int | None = None,
    ) -> None:
        self._defaults, self._seed = defaults, seed
        with ExitStack() as cleanup:
            self._ledger = ledger = Ledger(os.fspath(target), cleanup)
            self.source = Source(source, cleanup)
            self._settings = settings.request_settings(self.source.identity, defaults)
            if stored := ledger.manifest:
                self._refuse_changed(stored.request_settings, self._settings)
                if seed is not None:
                    self._refuse_changed({"seed": stored.seed}, {"seed": seed})
            self.tally, self._fingerprints = Tally(), set[str | None]()
            for line in ledger.saved_lines() if stored else ():
                self.tally.count(line)
                self._fingerprints.add(job_lines.fingerprint_of(line))
            self._cleanup = cleanup.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def open_pool(
        self, options: dict[str, Any], opener: Callable[[dict[str, Any]], Opened]
    ) -> Opened:
        """By default max_model_len and the device follow the cluster, so a job keeps its first."""
        if not (stored := self._ledger.manifest):
            return opener(options)
        kept = {"max_model_len": stored.pool_settings["max_model_len"]}
        config = PoolConfig(**options)
        if config.max_model_len:
            self._refuse_changed(kept, {"max_model_len": config.max_model_len})
        if config.device == "auto" and not config.replica_groups and stored.began_on_cpus:
            options = options | {"device": "cpu"}
        try:
            return opener(options | kept)
        except InvalidParameterError as error:
            if error.field not in kept:
                raise
            origin = f"the job in {self._ledger.name} began with {stored.model} at this length"
            raise InvalidParameterError(error.field, f"{error.problem} ({origin})") from None

    def run(self, pool: PoolClient, on_progress: Callable[[Tally], None]) -> Tally:
        """Do what is missing. The output appears only when every request has its line."""
        manifest = self._agree_with(pool)

        def report() -> None:
            pool.observe_job(self.source.total, self.tally.done, self.tally.failed)
            on_progress(self.tally)

        report()
        if self.tally.done < self.source.total:
            with closing(self._new_lines(pool, manifest)) as lines:
                self._save_in_parts(lines, report)
            report()
        self._ledger.publish(self.source.total)
        return self.tally

    def _agree_with(self, pool: PoolClient) -> Manifest:
        now = settings.pool_settings(pool)
        if stored := self._ledger.manifest:
            self._refuse_changed(stored.pool_settings, now)
            # A grammar library's release shows only in the lines that used it.
            plain = now["model"].split(" and ")
            with_grammar = [f"{fingerprint}-{grammar_library()}" for fingerprint in plain]
            for other in self._fingerprints - {None, *plain, *with_grammar}:
                self._refuse_changed({"llguidance": other}, {"llguidance": with_grammar[0]})
            return stored
        seed = random_seed() if self._seed is None else self._seed
        self._ledger.begin(manifest := Manifest(seed, pool.info.model, self._settings, now))
        return manifest

    def _new_lines(self, pool: PoolClient, manifest: Manifest) -> Generator[bytes | None]:
        """A request that failed for a passing reason gets none, so the next run takes it up."""
        tally, tokenizer, passing = self.tally, pool.tokenizer, None
        requests = admitted(self.source.rows(), tally, pool, self._defaults, manifest.seed)
        try:
            with closing(requests), closing(as_finished(pool, requests)) as landings:
                for landing in landings:
                    match landing:
                        case line, RequestOutput() as result if cause := _passing_cause(result):
                            passing = f"{line.place}: {cause}"
                        case line, RequestOutput() as result:
                            tally.tokens += sum(len(x.token_ids) for x in result.outputs)
                            yield job_lines.answer(line, manifest.model, result, tokenizer)
                        case line, Exception() as error:
                            yield job_lines.refusal(line, error)
                        case _:
                            yield None
        except PoolError as error:
            passing = str(error)
        if passing:
            missing = f"{self.source.total - tally.done} of {self.source.total} requests"
            raise PoolError(f"{missing} are not done ({passing}); run again to resume")

    def _save_in_parts(self, lines: Iterator[bytes | None], report: Callable[[], None]) -> None:
        part: list[bytes] = []
        size, started = 0, time.monotonic()
        saved = reported = started
        try:
            for line in lines:
                if line:
                    part.append(line)
                    size += len(line)
                    self.tally.count(line)
                now = time.monotonic()
                pause = min(max((now - started) / 100, LEAST_PART_SECONDS), MOST_PART_SECONDS)
                if size >= PART_BYTES or (part and now - saved >= pause):
                    self._commit(part)
                    part, size, saved = [], 0, time.monotonic()
                if now - reported >= _REPORT_SECONDS:
                    reported = now
                    report()
        except BaseException:  # Ctrl-C and SIGTERM too.
            with suppress(OSError, InvalidParameterError):
                self._commit(part)
            raise
        self._commit(part)

    def _commit(self, part: list[bytes]) -> None:
        self.source.refuse_changed()
        if part:
            self._ledger.commit(part)

    def _refuse_changed(self, before: settings.Settings, now: settings.Settings) -> None:
        settings.refuse_changed(before, now, self._ledger.name)


def _passing_cause(result: RequestOutput) -> str | None:
    if error := result.error:
        return error.message if error.retryable or error.code == "pool_closed" else None
    return "it was aborted" if any(x.finish_reason == "abort" for x in result.outputs) else None
