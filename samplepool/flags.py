"""Make a flag and a YAML key of every pool and sampling option."""

import inspect
import json
import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer
import yaml

from samplepool.cluster.config import PoolConfig
from samplepool.sampling.errors import InvalidParameterError
from samplepool.sampling.params import SamplingParams
from samplepool.sampling.validation import unknown_name

Command = TypeVar("Command", bound=Callable[..., None])
Values = dict[str, Any]

_CALLS = ("logits_processors", "observers")
# These are both a pool's option and a request's field, so the pool's go by another name.
_REGISTRIES = {f"register_{name}": name for name in _CALLS}
_REPEATED = {
    **dict.fromkeys(("stop_token_ids", "allowed_token_ids"), list[int]),
    **dict.fromkeys(("stop", "bad_words", *_CALLS, *_REGISTRIES), list[str]),
}
_JSON = (
    "logit_bias",
    "bad_words_token_ids",
    "structured_outputs",
    "speculative_config",
    "resources_per_shard",
    "replica_groups",
)


def with_option_flags(command: Command) -> Command:
    """Give a command that takes `**flags` a flag for each option that it does not name itself."""
    signature = inspect.signature(command)
    parameters = {name: p for name, p in signature.parameters.items() if name != "flags"}

    def add(name: str, kind: Any, *declarations: str, **settings: Any) -> None:
        annotation = Annotated[kind | None, typer.Option(*declarations, **settings)]
        keyword = inspect.Parameter.KEYWORD_ONLY
        parameters.setdefault(
            name, inspect.Parameter(name, keyword, default=None, annotation=annotation)
        )

    for options in (SamplingParams, PoolConfig):
        schema = options.model_json_schema()["properties"]
        for name, field in options.model_fields.items():
            json_type = schema[name].get("anyOf", [schema[name]])[0].get("type")
            kind = {"integer": int, "number": float, "boolean": bool}.get(json_type, str)
            default = "" if field.default in (None, ()) else f" Default: {field.default}."
            name = f"register_{name}" if options is PoolConfig and name in _CALLS else name
            flag = f"--{name.replace('_', '-')}"
            add(
                name,
                _REPEATED.get(name, kind),
                f"{flag}/--no-{flag[2:]}" if kind is bool else flag,
                help=f"{field.description}{' Repeat it for more.' * (name in _REPEATED)}{default}",
                metavar="JSON" if name in _JSON else None,
            )
    command.__signature__ = signature.replace(parameters=list(parameters.values()))  # type: ignore[attr-defined]
    command.__annotations__ = {name: p.annotation for name, p in parameters.items()}
    return command


def split_options(
    config: Path | None, flags: Mapping[str, Any], seed_of: str
) -> tuple[Values, Values]:
    """The pool's options and the sampling fields, both checked. A flag beats the file."""
    given = {name: _parse(name, value) for name, value in flags.items() if value is not None}
    return split_values({**(_read_config(config) if config else {}), **given}, seed_of)


def split_values(values: Values, seed_of: str) -> tuple[Values, Values]:
    """The same for options by their YAML names."""
    of_requests = {*_CALLS, "seed"} if seed_of == "request" else {*_CALLS}
    pool_names = {*PoolConfig.model_fields, *_REGISTRIES} - of_requests
    pool = {_REGISTRIES.get(name, name): x for name, x in values.items() if name in pool_names}
    sampling = {name: value for name, value in values.items() if name not in pool_names}
    PoolConfig(**pool)
    unlimited: Values = {"max_tokens": None}  # The model or a job's line may give the limit.
    SamplingParams(**unlimited | sampling)
    return pool, sampling


def _parse(name: str, value: Any) -> Any:
    if name in _JSON:
        return _parse_json(name, value)
    if name in _CALLS:
        return [_parse_json(name, x) if x.lstrip().startswith(("{", "[")) else x for x in value]
    if name in _REGISTRIES:
        pairs = [pair.split("=", 1) for pair in value]
        if any(len(pair) < 2 for pair in pairs) or len(dict(pairs)) < len(pairs):
            raise InvalidParameterError(name, "should be NAME=MODULE:FUNCTION, with each name once")
        return dict(pairs)
    return value


def _parse_json(name: str, text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InvalidParameterError(name, f"should be JSON: {error}") from None


def _read_config(path: Path) -> Values:
    try:
        with path.open("rb") as file:
            loader = yaml.SafeLoader(file)
            node = loader.get_single_node()
            content = {} if node is None else loader.construct_document(node)
    except (OSError, yaml.YAMLError) as error:
        reason = re.sub(r"\s+", " ", str(error))
        raise InvalidParameterError("config", f"cannot read {path}: {reason}") from None
    if not isinstance(content, dict):
        raise InvalidParameterError("config", f"{path} should map option names to values")
    names = [key.value for key, _ in node.value] if node else []
    check_names(names, str(path))
    for key, value in node.value if node else ():
        if key.value in ("replica_groups", "replica-groups"):
            _refuse_repeats(value, path)
    return {str(name).replace("-", "_"): value for name, value in content.items()}


def _refuse_repeats(node: yaml.Node, path: Path) -> None:
    """A forgotten dash joins two groups into one, and YAML would keep the second's values."""
    for group in node.value if isinstance(node, yaml.SequenceNode) else ():
        keys = [key.value for key, _ in group.value] if isinstance(group, yaml.MappingNode) else []
        if repeated := next((key for key in keys if keys.count(key) > 1), None):
            problem = f"a group in {path} has {repeated} twice; each group starts with a dash"
            raise InvalidParameterError("replica_groups", problem)


def check_names(given: Iterable[object], where: str, also_known: Iterable[str] = ()) -> None:
    names = [str(name).replace("-", "_") for name in given]
    known = [*PoolConfig.model_fields, *SamplingParams.model_fields, *_REGISTRIES, *also_known]
    for name in names:
        if names.count(name) > 1:
            raise InvalidParameterError(name, f"is given twice in {where}")
        if name not in known:
            raise unknown_name(name, known)
