"""Validated settings, and errors that name the key."""

from collections.abc import Iterable, Mapping
from typing import Annotated, Any, TypeVar, get_args

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    ValidationError,
    ValidationInfo,
    field_validator,
)

from nucfl.errors import InputError, suggestion


def as_list(value: object) -> object:
    if isinstance(value, str):
        return [part.strip() for part in value.split(",")]
    return [value] if isinstance(value, int | float) else value


Names = Annotated[list[str], BeforeValidator(as_list)]


class Settings(BaseModel):
    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        defer_build=True,
    )

    @field_validator("*", mode="before")
    @classmethod
    def _true_is_not_one(cls, value: object, info: ValidationInfo) -> object:
        if isinstance(value, bool) and info.field_name in cls.model_fields:
            wanted = cls.model_fields[str(info.field_name)].annotation
            if wanted is not Any and bool not in (wanted, *get_args(wanted)):
                raise ValueError("true and false are not allowed here")
        return value


Model = TypeVar("Model", bound=BaseModel)
_KEYS_OF_A_MAPPING = ("from", "missing", "values", "factor", "offset")


def validate(
    model: type[Model], values: Mapping[str, Any], section: str = "", beside: Iterable[str] = ()
) -> Model:
    """Return `values` as a `model`. The keys in `beside` are also offered for a misspelling."""
    try:
        return model.model_validate(values)
    except ValidationError as error:
        problem = error.errors()[0]
        prefix = f"{section}." if section else ""
        key = prefix + ".".join(str(part) for part in problem["loc"])
        if problem["type"] == "extra_forbidden":
            known = [prefix + name for name in (*beside, *_keys(model))]
            if key.startswith(("data.map.", "data.site_map.")):
                known = [f"{key.rpartition('.')[0]}.{name}" for name in _KEYS_OF_A_MAPPING]
            leaf = key.rpartition(".")[2]
            elsewhere = [name for name in known if name.rpartition(".")[2] == leaf]
            hint = f"Did you mean {elsewhere[0]}?" if elsewhere else suggestion(key, known)
            raise InputError(f"{key} is not a known key. {hint}") from error
        reason = problem["msg"].removeprefix("Value error, ").replace("Input should", "it should")
        if problem["type"] == "missing":
            raise InputError(f"{key} is missing.") from error
        if problem["type"] == "model_type":
            reason = "it should be a table of keys"
        elif isinstance(problem["input"], dict) and problem["type"] == "value_error":
            raise InputError(f"{reason}.") from error
        raise InputError(f"{key} = {problem['input']!r}: {reason}.") from error


def _keys(model: type[BaseModel]) -> list[str]:
    keys = []
    for name, field in model.model_fields.items():
        keys.append(name)
        if isinstance(field.annotation, type) and issubclass(field.annotation, BaseModel):
            keys += [f"{name}.{key}" for key in _keys(field.annotation)]
    return keys
