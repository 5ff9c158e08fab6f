"""A server's own options, beside those of its pool and its requests."""

from pydantic import Field, field_validator

from samplepool.sampling.errors import InvalidParameterError
from samplepool.sampling.validation import Options, Real

API_KEY_VARIABLE = "SAMPLEPOOL_API_KEY"
DRAIN_SECONDS = 25.0  # Kubernetes kills a pod after 30 by default.


class ServerSettings(Options):
    """Raises InvalidParameterError for a value that is not allowed."""

    model: str = Field(min_length=1)
    served_model_name: str | None = Field(None, min_length=1)
    api_key: str | None = Field(None, repr=False)
    drain_timeout: Real = Field(DRAIN_SECONDS, ge=0, le=1e6)

    @property
    def name(self) -> str:
        return self.served_model_name or self.model

    @field_validator("api_key", mode="before")
    @classmethod
    def _check_key(cls, key: object) -> object:
        """A secret read from a file ends in a newline, and one that failed to load is empty."""
        if key is not None and not (isinstance(key, str) and key.strip()):
            # Unlike a ValueError's, this message does not show the value.
            raise InvalidParameterError("api_key", "should be text, and not empty")
        return key and key.strip()
