"""The base class of user-supplied options, and readable validation errors."""

from collections.abc import Callable, Iterable
from difflib import get_close_matches
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator
from pydantic_core import ErrorDetails, PydanticCustomError

from hil_drivers.core.errors import InputError


class Options(BaseModel):
    """Immutable, validated options. Unknown keys and non-finite numbers are rejected."""

    model_config = ConfigDict(
        frozen=True, extra="forbid", allow_inf_nan=False, validate_default=True, defer_build=True
    )

    @model_validator(mode="before")
    @classmethod
    def _reject_unknown_keys(cls, values: Any) -> Any:
        for key in values if isinstance(values, dict) else ():
            if key not in cls.model_fields:
                raise make_key_error(key, f"unknown key; {suggest_choice(key, cls.model_fields)}")
        return values


class NoOptions(Options):
    """The options of a component that has no settings."""


def make_key_error(key: str, message: str) -> PydanticCustomError:
    """Return a validation error with `message` for `key` of the section being validated."""
    return PydanticCustomError("key", "{message}", {"key": key, "message": message})


def suggest_choice(word: str, choices: Iterable[str]) -> str:
    """Return a hint for a `word` that is not in `choices`: the closest match, or all of them."""
    choices, word = list(choices), str(word).lower()
    lowered = {choice.lower(): choice for choice in choices}
    stem = word.rpartition("_")[0] or word
    unit_variants = [choice for choice in choices if choice.rpartition("_")[0] in (word, stem)]
    if close := [lowered[c] for c in get_close_matches(word, lowered, 1, 0.75)] or unit_variants:
        return f"did you mean {close[0]}?"
    return f"choose from {', '.join(choices)}" if choices else "this kind takes no options"


def validate_options[Checked](
    validate: Callable[[Any], Checked],
    values: Any,
    get_location: Callable[[str], str] | None = None,
) -> Checked:
    """Return `validate(values)`, or raise `InputError` with one line for each invalid key.

    Each line gives the key and the likely fix, after `get_location(key)` if that is given.
    """
    try:
        return validate(values)
    except PydanticCustomError as error:
        raise InputError(error.message()) from None
    except ValidationError as error:
        problems = dict(map(_describe_error, error.errors()))
        lines = (
            f"{get_location(key) + ': ' if get_location else ''}{key}: {text}"
            for key, text in problems.items()
        )
        raise InputError("\n".join(lines)) from None


def _describe_error(error: ErrorDetails) -> tuple[str, str]:
    context = error.get("ctx", {})
    path = [*map(str, error["loc"]), *([context["key"]] if "key" in context else [])]
    key = ".".join(path)
    match error["type"]:
        case "key":
            return key, error["msg"]
        case "value_error":
            return key, str(context["error"])
        case "missing" if not path[-1].isdigit():
            return key, "is missing; give it a value"
        case "model_type":
            return key, "write it as a section, such as {key: value}, or leave it out"
        case "missing" | "tuple_type":
            return key.rstrip(".0123456789"), "write it as a full list in [brackets]"
    expected = error["msg"].partition(", unable")[0].replace("Input should", "it should")
    return key, f"{error['input']!r:.60} is not allowed; {expected}"
