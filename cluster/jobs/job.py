"""A batch job: requests in, and a result out for each, in order. A second run resumes it."""

import os
import time
from collections.abc import Callable, Generator, Iterator, Mapping
from contextlib import ExitStack, closing, suppress
from itertools import chain
from typing import Any, Self, TypeVar

from samplepool.cluster.client import PoolClient
from samplepool.cluster.config import PoolConfig
from samplepool.cluster.errors import PoolError
from samplepool.cluster.jobs import lines as job_lines
from samplepool.cluster.jobs.inputs.input_file import InputSpec
from samplepool.cluster.jobs.inputs.input_files import InputFiles
from samplepool.cluster.jobs.job_date import add_missing_date, date_for_new_job, refuse_other_date
from samplepool.cluster.jobs.job_folder import JobFolder
from samplepool.cluster.jobs.manifest import (
    REASONING,
    JobSettings,
    Manifest,
    pool_settings,
    refuse_changed,
    request_settings,
)
from samplepool.cluster.jobs.progress import JobProgress
from samplepool.cluster.jobs.requests import Models, admit_entries
from samplepool.cluster.jobs.submission import as_finished, transient_cause
from samplepool.cluster.jobs.tables.output_table import OutputTable, table_format
from samplepool.cluster.model.generation import once_ignored
from samplepool.cluster.outputs import RequestOutput
from samplepool.cluster.requests.grammar_validator import grammar_library
from samplepool.sampling.errors import InvalidParameterError
from samplepool.sampling.noise import random_seed

OpenedPool = TypeVar("OpenedPool")

# New lines are saved as a part once they are this large, or once a hundredth of the time so far
# has passed, within these bounds. A long job then makes few files.
PART_BYTES = 4 << 20
_MIN_PART_SECONDS = 1.0
_MAX_PART_SECONDS = 30.0
_REPORT_SECONDS = 0.1


class Job:
    """Opens its files at once, so that a mistake is reported before a model is loaded.

    `defaults` fills in the sampling fields that a request leaves out, and requests without a seed
    derive theirs from `seed`. Raises InvalidParameterError if a file cannot be used, or if the job
    was begun with another input or other settings.
    """

    def __init__(
        self,
        source: InputSpec,
        target: str | os.PathLike[str],
        defaults: Mapping[str, Any],
        seed: int | None = None,
    ) -> None:
        self.progress = JobProgress()
        self._defaults = defaults
        self._seed = seed
        self._saved_fingerprints: set[str | None] = set()
        with ExitStack() as cleanup:
            target = os.fspath(target)
            kind = table_format(target)
            self._folder = JobFolder(target, cleanup)
            begun_with = self._folder.manifest.request_settings if self._folder.manifest else None
            self.input = InputFiles(source, cleanup, begun_with, target)
            self._table = OutputTable(kind, self.input) if kind else None
            self._request_settings = request_settings(self.input.identity, defaults)
            if self._folder.manifest:
                self._resume(self._folder.manifest)
            self._cleanup = cleanup.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def open_pool(
        self, options: dict[str, Any], opener: Callable[[dict[str, Any]], OpenedPool]
    ) -> OpenedPool:
        """Call `opener` with the pool's options, completed from the job's first run.

        By default max_model_len and the device follow the cluster, which may have changed.
        """
        stored = self._folder.manifest
        if not stored:
            return opener(options)
        kept = {"max_model_len": stored.pool_settings["max_model_len"]}
        config = PoolConfig(**options)
        refuse_other_date(self._folder, config.chat_date)
        if config.max_model_len:
            self._refuse_changed(kept, {"max_model_len": config.max_model_len})
        try:
            return opener(stored.complete(options))
        except InvalidParameterError as error:
            if error.field not in kept:
                raise
            origin = f"the job in {self._folder.name} began with {stored.model} at this length"
            raise InvalidParameterError(error.field, f"{error.problem} ({origin})") from None

    def run(self, pool: PoolClient, on_progress: Callable[[JobProgress], None]) -> JobProgress:
        """Do what is missing. The output appears only when every request has its line.

        Raises InvalidParameterError if the pool would answer otherwise than the job's first one.
        After a PoolError or an OSError, another run goes on from what has been saved.
        """
        manifest = self._manifest_for(pool)
        models = Models(manifest.model, tuple(filter(None, manifest.fingerprints)))
        models.require_adapter(self._defaults.get("lora"))

        def report() -> None:
            pool.observe_job(self.input.total, self.progress.done, self.progress.failed)
            on_progress(self.progress)

        report()
        if self.progress.done < self.input.total:
            add_missing_date(self._folder, pool)
            with closing(self._new_lines(pool, manifest, models)) as lines:
                self._save_in_parts(lines, report)
            report()
        self._folder.publish(self.input.total, self._table.blocks if self._table else None)
        return self.progress

    def _resume(self, stored: Manifest) -> None:
        self._refuse_changed(stored.request_settings, self._request_settings)
        if self._seed is not None:
            self._refuse_changed({"seed": stored.seed}, {"seed": self._seed})
        if self._folder.table_progress:
            self.progress = self._folder.table_progress
            return
        for line in self._folder.saved_lines():
            self.progress.count(line)
            self._saved_fingerprints.add(job_lines.fingerprint_of(line))

    def _manifest_for(self, pool: PoolClient) -> Manifest:
        """The stored manifest if the pool matches it, or a new one for a job that is new."""
        current = pool_settings(pool)
        if stored := self._folder.manifest:
            if not stored.separates_reasoning:
                current.pop(REASONING, None)
            self._refuse_newly_applied(stored.pool_settings, current)
            self._refuse_changed(stored.pool_settings, current)
            self._refuse_other_grammar_library([*chain(*stored.fingerprints.values())])
            refuse_other_date(self._folder, pool.tokenizer.chat.date if pool.tokenizer else None)
            return stored
        manifest = Manifest(
            seed=random_seed() if self._seed is None else self._seed,
            model=pool.info.model,
            request_settings=self._request_settings,
            pool_settings=current,
            chat_date=date_for_new_job(pool),
        )
        self._folder.begin(manifest)
        return manifest

    def _refuse_newly_applied(self, before: JobSettings, now: JobSettings) -> None:
        """After an upgrade, the user has changed nothing that `_refuse_changed` could name."""
        added = now["generation_config"].keys() - before.get("generation_config", {})
        if keys := ", ".join(once_ignored(added)):
            problem = f"the job in {self._folder.name} began without the model's {keys}"
            advice = "remove that from generation_config.json, or choose a new output"
            raise InvalidParameterError(
                "generation_config", f"{problem}, which earlier releases ignored; {advice}"
            )

    def _refuse_other_grammar_library(self, fingerprints: list[str]) -> None:
        """Its release is not in the manifest, but in the fingerprints of the lines that used it."""
        with_grammar = [f"{fingerprint}-{grammar_library()}" for fingerprint in fingerprints]
        for other in self._saved_fingerprints - {None, *fingerprints, *with_grammar}:
            self._refuse_changed({"llguidance": other}, {"llguidance": with_grammar[0]})

    def _new_lines(
        self, pool: PoolClient, manifest: Manifest, models: Models
    ) -> Generator[bytes | None]:
        """Output lines as their requests end, and None while none does.

        A request that failed for a transient reason gets no line, so the next run takes it up.
        """
        progress = self.progress
        tokenizer = pool.tokenizer
        fingerprints = manifest.fingerprints
        transient_failure = None
        requests = admit_entries(
            self.input.entries(),
            done=progress,
            pool=pool,
            defaults=self._defaults,
            seed=manifest.seed,
            chat_date=self._folder.chat_date,
            separates_reasoning=manifest.separates_reasoning,
            models=models,
        )
        try:
            with closing(requests), closing(as_finished(pool, requests)) as finished_requests:
                for finished in finished_requests:
                    if finished is None:
                        yield None
                        continue
                    origin, result = finished
                    _refuse_other_weights(origin, result, fingerprints)
                    if isinstance(result, Exception):
                        yield job_lines.refusal_line(origin, result)
                    elif cause := transient_cause(result):
                        transient_failure = f"{origin.place}: {cause}"
                    else:
                        progress.tokens += sum(len(output.token_ids) for output in result.outputs)
                        yield job_lines.result_line(origin, manifest.model, result, tokenizer)
        except PoolError as error:
            transient_failure = str(error)
        if transient_failure:
            missing = f"{self.input.total - progress.done} of {self.input.total} requests"
            raise PoolError(f"{missing} are not done ({transient_failure}); run again to resume")

    def _save_in_parts(self, lines: Iterator[bytes | None], report: Callable[[], None]) -> None:
        part: list[bytes] = []
        part_bytes = 0
        started = time.monotonic()
        saved_at = started
        reported_at = started
        try:
            for line in lines:
                if line:
                    part.append(line)
                    part_bytes += len(line)
                    self.progress.count(line)
                now = time.monotonic()
                interval = min(max((now - started) / 100, _MIN_PART_SECONDS), _MAX_PART_SECONDS)
                if part_bytes >= PART_BYTES or (part and now - saved_at >= interval):
                    self._save(part)
                    part = []
                    part_bytes = 0
                    saved_at = time.monotonic()
                if now - reported_at >= _REPORT_SECONDS:
                    reported_at = now
                    report()
        except BaseException:  # Ctrl-C and SIGTERM too.
            with suppress(OSError, InvalidParameterError):
                self._save(part)
            raise
        self._save(part)

    def _save(self, part: list[bytes]) -> None:
        self.input.refuse_changed()
        if part:
            self._folder.save_part(part)

    def _refuse_changed(self, before: JobSettings, now: JobSettings) -> None:
        refuse_changed(before, now, self._folder.name)


def _refuse_other_weights(
    origin: job_lines.RequestOrigin,
    result: RequestOutput | Exception,
    fingerprints: Mapping[str | None, list[str]],
) -> None:
    """Whoever shares the pool may update it. The job then stops before it saves such a line."""
    if isinstance(result, Exception):
        return
    own = fingerprints[result.params.lora]
    found = result.system_fingerprint
    if found not in own and found not in (f"{one}-{grammar_library()}" for one in own):
        change = f"{origin.place} has the fingerprint {found}, and the job has {' and '.join(own)}"
        raise PoolError(f"the pool's weights have changed: {change}; restore them")
