"""A server's own options, beside those of its pool and its requests."""

from collections.abc import Collection
from typing import Self

from pydantic import Field, field_validator, model_validator

from samplepool.sampling.errors import InvalidParameterError
from samplepool.sampling.validation import Integer, Options, Real

API_KEY_VARIABLE = "SAMPLEPOOL_API_KEY"
MAX_FRONT_ENDS = 256
DRAIN_SECONDS = 25.0  # Kubernetes kills a pod after 30 by default.
TRANSFER_TIMEOUT_SECONDS = 300.0  # That of vLLM's rendezvous, and of its HTTP client.


class ServerSettings(Options):
    """Raises InvalidParameterError for a value that is not allowed."""

    model: str = Field(min_length=1)
    served_model_name: str | None = Field(None, min_length=1)
    api_key: str | None = Field(None, repr=False)
    api_keys_file: str | None = Field(None, min_length=1)
    otlp_traces_endpoint: str | None = Field(None, min_length=1)
    api_server_count: Integer = Field(1, ge=1, le=MAX_FRONT_ENDS)
    drain_timeout: Real = Field(DRAIN_SECONDS, ge=0, le=1e6)
    enable_admin_routes: bool = False
    allowed_weights_dir: tuple[str, ...] = ()
    weight_transfer_timeout: Real = Field(TRANSFER_TIMEOUT_SECONDS, gt=0, le=1e6)

    @property
    def name(self) -> str:
        return self.served_model_name or self.model

    @property
    def has_keys(self) -> bool:
        return bool(self.api_key or self.api_keys_file)

    @field_validator("api_key", mode="before")
    @classmethod
    def _check_key(cls, key: object) -> object:
        """A secret read from a file ends in a newline, and one that failed to load is empty."""
        if key is not None and not (isinstance(key, str) and key.strip()):
            # Unlike a ValueError's, this message does not show the value.
            raise InvalidParameterError("api_key", "should be text, and not empty")
        return key and key.strip()

    @field_validator("allowed_weights_dir", mode="before")
    @classmethod
    def _list_folders(cls, folders: object) -> object:
        """`serve run` passes every value as text."""
        return [folders] if isinstance(folders, str) else folders

    @model_validator(mode="after")
    def _check_admin_options(self) -> Self:
        if self.allowed_weights_dir and not self.enable_admin_routes:
            raise InvalidParameterError("allowed_weights_dir", "needs enable_admin_routes")
        return self

    def check_adapters(self, names: Collection[str] | None) -> None:
        """`names` are those of the pool's `lora_modules`."""
        if self.name in (names or ()):
            problem = f"{self.name!r} is the name of the served model"
            raise InvalidParameterError("lora_modules", problem)
