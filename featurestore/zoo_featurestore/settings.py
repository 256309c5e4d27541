"""The strict base class of recipe tables, and the normalization of column names."""

import unicodedata
from collections.abc import Mapping
from functools import lru_cache
from typing import Annotated, Any, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    ModelWrapValidatorHandler,
    ValidationError,
    model_validator,
)

from zoo_featurestore.errors import UserError, format_suggestion


@lru_cache(maxsize=1 << 14)
def normalize_name(name: str) -> str:
    """Return the form of `name` under which columns are compared: `Site ID ` becomes `site_id`."""
    return "_".join(unicodedata.normalize("NFC", name.casefold()).split())


Name = Annotated[str, AfterValidator(normalize_name)]
type OneOrMany[T] = Annotated[
    tuple[T, ...], BeforeValidator(lambda value: (value,) if isinstance(value, str) else value)
]
Names = OneOrMany[Name]


class Settings(BaseModel):
    """An immutable, validated recipe table. An unknown key is an error that suggests the closest known key."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True, serialize_by_alias=True
    )

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, value: Any) -> Any:
        if not isinstance(value, Mapping):
            return value
        known_keys = [field.alias or name for name, field in cls.model_fields.items()]
        for key in value:
            if key not in known_keys:
                raise ValueError(f"unknown key {key!r}. {format_suggestion(key, known_keys)}")
        return value

    @model_validator(mode="wrap")
    @classmethod
    def _unset_false_keys(cls, value: Any, validate: ModelWrapValidatorHandler[Self]) -> Self:
        """Treat a key as unset if it is `false` and that is not a valid value for it, as `--set KEY=false` requires."""
        try:
            return validate(value)
        except ValidationError as error:
            if not isinstance(value, Mapping):
                raise
            invalid_keys = {detail["loc"][0] for detail in error.errors() if detail["loc"]}
            remaining = {key: item for key, item in value.items() if item is not False or key not in invalid_keys}
            if len(remaining) == len(value):
                raise
        return validate(remaining)

    @classmethod
    def parse(cls, value: Any, error_location: str) -> Self:
        """Return the validated `value`, or raise `UserError` with the prefix `error_location`."""
        try:
            return cls.model_validate(value)
        except ValidationError as error:
            first_error = error.errors()[0]
            path = ".".join(str(step) for step in first_error["loc"])
            message = first_error["msg"].removeprefix("Value error, ").replace("Field required", "this key is required")
            if first_error["type"] not in ("value_error", "missing"):
                message += f", not {first_error['input']!r}"
            raise UserError(": ".join(filter(None, (error_location, path, message)))) from None
