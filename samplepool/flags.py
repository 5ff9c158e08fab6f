"""Make a flag and a YAML key of every pool and sampling option."""

import inspect
import logging
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import typer
from pydantic.fields import FieldInfo

from samplepool.cluster.config import PoolConfig
from samplepool.cluster.jobs.inputs.reading import doubt_about_word, excerpt
from samplepool.config_file import parse_json, read_config
from samplepool.sampling.errors import InvalidParameterError
from samplepool.sampling.params import SamplingParams
from samplepool.sampling.validation import unknown_name

logger = logging.getLogger("samplepool")

Command = TypeVar("Command", bound=Callable[..., None])
Values = dict[str, Any]
SeedOwner = Literal["pool", "request"]  # Both have a `seed`, and a command says whose its flag is.

# A request's fields of these names call plugins. The pool's options of the same names register
# them, so as flags and YAML keys those are `register_logits_processors` and `register_observers`.
_PLUGIN_FIELDS = ("logits_processors", "observers")
_REGISTRIES = {f"register_{name}": name for name in _PLUGIN_FIELDS}
_FLAG_TYPES = {"integer": int, "number": float, "boolean": bool}  # Any other JSON type is text.
_REPEATED = {
    **dict.fromkeys(("stop_token_ids", "allowed_token_ids", "logprob_token_ids"), list[int]),
    "placement_group_bundles": list[int],
    "lora_modules": list[str],
    **dict.fromkeys(("stop", "bad_words", *_PLUGIN_FIELDS, *_REGISTRIES), list[str]),
}
_JSON = (
    "logit_bias",
    "bad_words_token_ids",
    "repetition_detection",
    "structured_outputs",
    "speculative_config",
    "resources_per_shard",
    "replica_groups",
)


def with_option_flags(command: Command) -> Command:
    """Give a command that takes `**flags` a flag for each option that it does not name itself."""
    signature = inspect.signature(command)
    parameters = dict(signature.parameters)
    del parameters["flags"]
    for parameter in _option_parameters():
        parameters.setdefault(parameter.name, parameter)
    # Typer makes a command's flags from these two.
    command.__signature__ = signature.replace(parameters=list(parameters.values()))  # type: ignore[attr-defined]
    command.__annotations__ = {name: parameter.annotation for name, parameter in parameters.items()}
    return command


def _option_parameters() -> Iterator[inspect.Parameter]:
    for options in (SamplingParams, PoolConfig):
        properties = options.model_json_schema()["properties"]
        for name, field in options.model_fields.items():
            if name == "answer_format":  # Only a chat fills it in.
                continue
            flag_type = _flag_type(properties[name])
            if options is PoolConfig and name in _PLUGIN_FIELDS:
                name = f"register_{name}"
            yield _flag_parameter(name, flag_type, _help_text(name, field))


def _flag_type(schema: dict[str, Any]) -> type:
    """A field that takes several types, such as `int | None`, has a flag for the first."""
    first = schema["anyOf"][0] if "anyOf" in schema else schema
    return _FLAG_TYPES.get(first.get("type", "string"), str)


def _help_text(name: str, field: FieldInfo) -> str:
    text = str(field.description)
    if name in _REPEATED:
        text += " Repeat it for more."
    if field.default not in (None, ()):
        text += f" Default: {field.default}."
    return text


def _flag_parameter(name: str, flag_type: type, help_text: str) -> inspect.Parameter:
    """Its default is None, so that a flag that is not given leaves the option to the YAML file."""
    flag = name.replace("_", "-")
    option = typer.Option(
        f"--{flag}/--no-{flag}" if flag_type is bool else f"--{flag}",
        help=help_text,
        metavar="JSON" if name in _JSON else None,
    )
    value_type: Any = _REPEATED.get(name, flag_type)
    annotation = Annotated[value_type | None, option]
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
    )


def split_options(
    config: Path | None, flags: Mapping[str, Any], seed_of: SeedOwner
) -> tuple[Values, Values]:
    """The pool's options and the sampling fields, both checked. A flag beats the file."""
    given = {name: _parse(name, value) for name, value in flags.items() if value is not None}
    from_file, warnings = read_config(config) if config else ({}, [])
    check_names(from_file, str(config))
    values = {str(name).replace("-", "_"): value for name, value in from_file.items()}
    pool, sampling = split_values(values | given, seed_of)
    for warning in [*warnings, *_doubts_about_words(sampling)]:  # An error would come alone.
        logger.warning("%s", warning)
    return pool, sampling


def split_values(values: Values, seed_of: SeedOwner) -> tuple[Values, Values]:
    """Like `split_options`, for values that are parsed already and have their YAML names."""
    pool_names = {*PoolConfig.model_fields, *_REGISTRIES} - set(_PLUGIN_FIELDS)
    if seed_of == "request":
        pool_names.remove("seed")
    pool = {}
    sampling = {}
    for name, value in values.items():
        if name in pool_names:
            pool[_REGISTRIES.get(name, name)] = value
        else:
            sampling[name] = value
    # These two are made only so that they raise InvalidParameterError for a bad value.
    PoolConfig(**pool)
    unlimited: Values = {"max_tokens": None}  # The model or a job's line may give the limit.
    SamplingParams(**unlimited | sampling)
    return pool, sampling


def _doubts_about_words(sampling: Values) -> Iterator[str]:
    for name in ("stop", "bad_words"):
        words = sampling.get(name) or []
        words = [words] if isinstance(words, str) else words
        for word in words:
            if isinstance(word, str) and (doubt := doubt_about_word(word, len(words) == 1)):
                yield f"{name}: {excerpt(word)} {doubt}"


def _parse(name: str, value: Any) -> Any:
    if name in _JSON:
        return _parse_json(name, value)
    if name in _PLUGIN_FIELDS:
        return [_parse_plugin_call(name, text) for text in value]
    if name in _REGISTRIES or name == "lora_modules":
        pairs = [pair.split("=", 1) for pair in value]
        if any(len(pair) < 2 for pair in pairs) or len(dict(pairs)) < len(pairs):
            form = "NAME=MODULE:FUNCTION" if name in _REGISTRIES else "NAME=PATH"
            raise InvalidParameterError(name, f"should be {form}, with each name once")
        return dict(pairs)
    return value


def _parse_plugin_call(name: str, text: str) -> Any:
    """It is a plugin's bare name, or JSON that also has arguments."""
    return _parse_json(name, text) if text.lstrip().startswith(("{", "[")) else text


def _parse_json(name: str, text: str) -> Any:
    try:
        return parse_json(text, name)
    except InvalidParameterError:
        raise
    except (ValueError, RecursionError) as error:
        raise InvalidParameterError(name, f"should be JSON: {error}") from None


def check_names(given: Iterable[object], where: str, also_known: Iterable[str] = ()) -> None:
    """Refuse a name that is unknown or repeated. A dash in a name counts as an underscore."""
    names = [str(name).replace("-", "_") for name in given]
    known = [*PoolConfig.model_fields, *SamplingParams.model_fields, *_REGISTRIES, *also_known]
    for name in names:
        if names.count(name) > 1:
            raise InvalidParameterError(name, f"is given twice in {where}")
        if name not in known:
            raise unknown_name(name, known)
