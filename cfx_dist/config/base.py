"""The one validation that files, overrides, Tune trials and Python callers all pass through."""

from collections.abc import Callable, Iterable, Mapping
from typing import Annotated, Any, Self, get_args

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, ValidationError

from cfx_dist.errors import UserError, suggest

PATH_KEYS = (
    *("data", "out", "autoencoder", "lpips_weights", "path", "weights"),
    *("classifier", "classifier_weights", "training_data", "realism_autoencoder", "region", "audit", "compare"),
)
"""The settings, of any command, that name a file or a folder."""


def _listed(value: Any) -> Any:
    if isinstance(value, str):
        return [part.strip() for part in value.strip("[]").split(",") if part.strip()]
    return [value] if isinstance(value, int | float) else value


def _repeated(value: Any) -> Any:
    if not isinstance(value, list):
        return _listed(value)
    return [part for item in value for part in (_listed(item) if isinstance(item, str) else [item])]


Listed = BeforeValidator(_listed)
"""Lets a list be given as one value, or as `a,b,c` on the command line."""

Repeated = BeforeValidator(_repeated)
"""The same for a flag, which may also be given several times."""

Floats = Annotated[list[float], Repeated]
Words = Annotated[list[str], Repeated]
Names = Annotated[list[str], Listed]


def _rising_pair(values: list[float]) -> list[float]:
    if len(values) != 2 or values[0] >= values[1]:
        raise ValueError("give the value of black and the greater one of white, such as 0,4095")
    return values


BlackAndWhite = Annotated[list[float], Repeated, AfterValidator(_rising_pair)]


def is_path(key: str) -> bool:
    return key.rpartition(".")[2] in PATH_KEYS


def flatten(values: Mapping[str, Any]) -> dict[str, Any]:
    """Nested settings as dotted keys, with `classifier` spelled out as `classifier.path`."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        if isinstance(value, Mapping):
            flat |= {f"{key}.{inner}": item for inner, item in flatten(value).items()}
        else:
            flat["classifier.path" if key == "classifier" else key] = value
    return flat


class Settings(BaseModel):
    """Immutable settings. A field's docstring is its help text."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, use_attribute_docstrings=True, coerce_numbers_to_str=True, allow_inf_nan=False
    )

    @classmethod
    def parse(cls, values: Mapping[str, Any]) -> Self:
        try:
            return cls.model_validate(values)
        except ValidationError as error:
            raise UserError("\n".join(cls._explain(problem) for problem in error.errors())) from None

    def replace(self, **changes: Any) -> Self:
        """A validated copy with some fields changed."""
        return self.parse(self.model_dump() | changes)

    def dotted(self) -> dict[str, Any]:
        return flatten(self.model_dump())

    def paths(self) -> dict[str, str]:
        return {key: value for key, value in self.dotted().items() if value and is_path(key)}

    def with_paths(self, change: Callable[[str], str]) -> Self:
        nested = {key: value.with_paths(change) for key, value in self if isinstance(value, Settings)}
        own = {key: change(value) for key, value in self if isinstance(value, str) and is_path(key)}
        return self.replace(**nested, **own)

    @classmethod
    def dotted_keys(cls) -> list[str]:
        """Every key, with those of nested settings as `outer.inner`."""
        keys = []
        for name, field in cls.model_fields.items():
            keys.append(name)
            for kind in (field.annotation, *get_args(field.annotation)):
                if isinstance(kind, type) and issubclass(kind, Settings):
                    keys += [f"{name}.{inner}" for inner in kind.dotted_keys()]
        return keys

    @classmethod
    def _explain(cls, problem: Mapping[str, Any]) -> str:
        key = ".".join(part for part in problem["loc"] if isinstance(part, str))
        if problem["type"] == "extra_forbidden":
            return f"Unknown setting '{key}'. {suggest(key, cls.dotted_keys())}"
        if problem["type"] == "missing":
            return f"The setting '{key}' is missing. Add {key}=… to the command."
        return _refusal(f"{key}=" if key else "", problem)


def _refusal(setting: str, problem: Mapping[str, Any]) -> str:
    reason = problem["msg"].removeprefix("Value error, ")
    return f"{setting}{problem['input']!r:.80}: {reason}." if setting else f"{reason}."


def explain_flags(error: ValidationError) -> str:
    """For settings that were given as a command's options."""
    flags = [f"--{problem['loc'][0]} ".replace("_", "-") if problem["loc"] else "" for problem in error.errors()]
    return "\n".join(map(_refusal, flags, error.errors(), strict=False))


def parse_overrides(arguments: Iterable[str]) -> dict[str, str]:
    overrides = {}
    for argument in arguments:
        key, separator, value = argument.partition("=")
        if not separator or not key:
            raise UserError(f"'{argument}' is not a setting. Write settings as key=value, such as steps=2000.")
        overrides[key] = value
    return overrides
