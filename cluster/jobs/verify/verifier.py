"""Go through a job's input, and hold each request's line to what a pool would write."""

import datetime
import json
from collections.abc import Generator, Iterator, Mapping
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from typing import Any, Self

from samplepool.cluster.client import PoolClient
from samplepool.cluster.errors import PoolError
from samplepool.cluster.jobs import lines as job_lines
from samplepool.cluster.jobs.inputs.input_file import InputSpec
from samplepool.cluster.jobs.inputs.input_files import InputFiles
from samplepool.cluster.jobs.job_folder import read_settings
from samplepool.cluster.jobs.lines import RequestOrigin
from samplepool.cluster.jobs.requests import Models, admit, read_entries
from samplepool.cluster.jobs.submission import as_finished
from samplepool.cluster.jobs.verify.line_check import LineCheck, first_difference
from samplepool.cluster.jobs.verify.output_file import OutputFile, OutputLine
from samplepool.cluster.jobs.verify.report import LineFinding, Tally
from samplepool.cluster.openai.requests import OpenAIRequest
from samplepool.cluster.requests.state import RequestState
from samplepool.sampling.errors import InvalidParameterError
from samplepool.sampling.params import SamplingParams

# A replay by its check and choice, or else the verdict on a line that needs none.
_Work = tuple[tuple[LineCheck, int] | None, RequestState | LineFinding | None]


class Verifier:
    """Opens its files at once, and writes to none. The arguments are those of `job.Job`.

    The job's folder, if it is there, supplies the seed and the `defaults` that are left out.
    Raises InvalidParameterError if a file cannot be used.
    """

    def __init__(
        self, source: InputSpec, target: str, defaults: Mapping[str, Any], seed: int | None = None
    ) -> None:
        self.tally = Tally()
        self._manifest, self._chat_date = read_settings(target)
        self._defaults = dict(defaults)
        self._seed = seed
        with ExitStack() as cleanup:
            begun_with = self._manifest.request_settings if self._manifest else None
            self._output = OutputFile(target, cleanup)
            self.input = InputFiles(source, cleanup, begun_with, target)
            self._cleanup = cleanup.pop_all()
        self.notes = sorted(self.input.notes)  # What the user should know of the check.
        if self._manifest:
            stored = self._manifest.request_settings
            if stored.get("input") != self.input.identity["input"]:
                self.notes.append(f"The bytes of {source.name} are not those that the job read")
            taken = {name: stored[name] for name in SamplingParams.model_fields if name in stored}
            taken["seed"] = self._manifest.seed
            for name in defaults if seed is None else [*defaults, "seed"]:
                taken.pop(name, None)
            if taken:
                self.notes.append(f"From {target}.job: {json.dumps(taken)}")
            self._seed = taken.pop("seed", seed)
            self._defaults |= taken

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: Any) -> None:
        self._cleanup.__exit__(*details)

    def pool_options(self, options: dict[str, Any]) -> dict[str, Any]:
        return self._manifest.complete(options) if self._manifest else options

    def run(self, pool: PoolClient) -> Iterator[LineFinding | None]:
        """Findings in no order, and None now and then. `tally` keeps count.

        Raises PoolError if the pool cannot finish the check.
        """
        for finding in self._findings(pool):
            self.tally.findings += finding is not None
            yield finding

    def _findings(self, pool: PoolClient) -> Iterator[LineFinding | None]:
        with closing(self._work(pool)) as work, closing(as_finished(pool, work)) as finished:
            for item in finished:
                key, result = item or (None, None)
                if result is None or isinstance(result, LineFinding):
                    yield result
                elif isinstance(result, PoolError):
                    raise result
                else:
                    assert key
                    check, choice = key
                    check.add(choice, result)
                    yield self._verdict(check, pool) if check.is_complete else None
        self.input.refuse_changed()
        yield from self._output.leftovers()

    def _verdict(self, check: LineCheck, pool: PoolClient) -> LineFinding | None:
        finding = check.verdict(pool)
        if finding is None:
            self.tally.verified += 1
            self.tally.tokens += check.tokens
        return finding

    def _work(self, pool: PoolClient) -> Generator[_Work]:
        base = self._manifest.model if self._manifest else pool.info.model
        models = Models(base, tuple(pool.identity().adapters))
        models.require_adapter(self._defaults.get("lora"))
        requests = read_entries(
            self.input.entries(),
            done=(),
            defaults=self._defaults,
            seed=self._seed,
            chat_date=self._date_for(pool),
            separates_reasoning=not self._manifest or self._manifest.separates_reasoning,
            models=models,
        )
        with closing(requests):
            for origin, request in requests:
                line = self._output.take(origin.number)
                if line is None:
                    yield None, _finding(origin, None, f"{origin.place} of the input has no answer")
                    continue
                if line.problem:
                    yield None, _finding(origin, line, line.problem)
                    continue
                yield from self._work_for(origin, request, line, pool)

    def _work_for(
        self,
        origin: RequestOrigin,
        request: OpenAIRequest | Exception,
        line: OutputLine,
        pool: PoolClient,
    ) -> Iterator[_Work]:
        if isinstance(request, OpenAIRequest):
            request = self._seeded(request, line)
        admitted = admit(origin, request, pool)
        if isinstance(admitted, Exception):
            yield None, self._check_refusal(origin, line, admitted)
            return
        assert isinstance(request, OpenAIRequest)
        check = LineCheck(origin, line, admitted)
        if fault := check.plain_fault():
            yield None, fault
            return
        for choice, replay in enumerate(check.replays(request, pool)):
            yield (check, choice), replay

    def _seeded(self, request: OpenAIRequest, line: OutputLine) -> OpenAIRequest:
        """If neither the request nor the job has a seed, only the line can tell it."""
        seed = line.body.get("seed")
        if request.fields.get("seed") is None and type(seed) is int:
            with suppress(InvalidParameterError):
                SamplingParams(seed=seed)
                self.tally.unchecked_seeds += 1
                return replace(request, fields={**request.fields, "seed": seed})
        return request

    def _check_refusal(
        self, origin: RequestOrigin, line: OutputLine, error: Exception
    ) -> LineFinding | None:
        own = json.loads(job_lines.refusal_line(origin, error))
        message = own["error"]["message"]
        match line.fields:
            # Another release may word it in another way.
            case {"error": {"message": str(worded)}} if own["response"]["status_code"] == 400:
                own["error"]["message"] = worded
                own["response"]["body"]["error"]["message"] = worded
                if not first_difference(line.fields, own):
                    self.tally.refused += 1
                    return None
        return _finding(origin, line, f"this pool refuses its request ({message})")

    def _date_for(self, pool: PoolClient) -> str | None:
        """The last resort is the day of the first response, in this machine's time zone."""
        pinned = pool.tokenizer.chat.date if pool.tokenizer else None
        created = self._output.first_created
        guess = datetime.date.fromtimestamp(created).isoformat() if created else None
        return pinned or self._chat_date or guess


def _finding(origin: RequestOrigin, line: OutputLine | None, reason: str) -> LineFinding:
    line_number = line.line_number if line else None
    return LineFinding(line_number=line_number, custom_id=origin.custom_id, reason=reason)
