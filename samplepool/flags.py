"""Make a flag and a YAML key of every pool and sampling option."""

import inspect
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any, TypeVar

import typer
import yaml

from samplepool.cluster.config import PoolConfig
from samplepool.sampling.errors import InvalidParameterError
from samplepool.sampling.params import UNSUPPORTED, SamplingParams
from samplepool.sampling.validation import unknown_name

Command = TypeVar("Command", bound=Callable[..., None])
Values = dict[str, Any]

_LISTS = {"stop": list[str], "stop_token_ids": list[int]}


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
            json_type = schema[name].get("anyOf", [schema[name]])[0]["type"]
            kind = {"integer": int, "number": float, "boolean": bool}.get(json_type, str)
            default = "" if field.default in (None, ()) else f" Default: {field.default}."
            flag = f"--{name.replace('_', '-')}"
            add(
                name,
                _LISTS.get(name, kind),
                f"{flag}/--no-{flag[2:]}" if kind is bool else flag,
                help=f"{field.description}{default}",
            )
    for name in UNSUPPORTED:  # So that they are refused by name, and not as typing mistakes.
        add(name, str, hidden=True)
    command.__signature__ = signature.replace(parameters=list(parameters.values()))  # type: ignore[attr-defined]
    command.__annotations__ = {name: p.annotation for name, p in parameters.items()}
    return command


def split_options(
    config: Path | None, flags: Mapping[str, Any], seed_of: str
) -> tuple[Values, Values]:
    """The pool's options and the sampling fields, both checked. A flag beats the file."""
    given = {name: value for name, value in flags.items() if value is not None}
    values = {**(_read_config(config) if config else {}), **given}
    pool_names = PoolConfig.model_fields.keys() - ({"seed"} if seed_of == "request" else set())
    pool = {name: value for name, value in values.items() if name in pool_names}
    sampling = {name: value for name, value in values.items() if name not in pool_names}
    PoolConfig(**pool)
    SamplingParams(**sampling)
    return pool, sampling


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
    names = [str(key.value).replace("-", "_") for key, _ in node.value] if node else []
    known = [*PoolConfig.model_fields, *SamplingParams.model_fields, *UNSUPPORTED]
    for name in names:
        if names.count(name) > 1:
            raise InvalidParameterError(name, f"is given twice in {path}")
        if name not in known:
            raise unknown_name(name, known)
    return {str(name).replace("-", "_"): value for name, value in content.items()}
