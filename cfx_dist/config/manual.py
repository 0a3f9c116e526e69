"""What `cfx recipes` prints."""

import json
import textwrap
from collections.abc import Iterator

from pydantic.fields import FieldInfo

from cfx_dist.config.base import Settings
from cfx_dist.config.recipes import flatten, method_settings, packaged, read_recipe


def list_recipes() -> str:
    recipes = packaged()
    width = max(map(len, recipes))
    summaries = {name: file.read_text().partition("\n")[0].lstrip("# ") for name, file in recipes.items()}
    return "\n".join(f"{name:{width}}  {summary}" for name, summary in summaries.items())


def describe_recipe(name: str) -> str:
    """The recipe as YAML that `cfx train` takes. A value of null is chosen for you."""
    given = flatten(read_recipe(name))
    kind = method_settings(given)
    lines = []
    for key, field in _fields(kind):
        lines += textwrap.wrap(
            " ".join((field.description or "").split()), 110, initial_indent="# ", subsequent_indent="# "
        )
        if key not in given and field.is_required():
            lines.append(f"# {key}: (required)")
        else:
            value = given.get(key, field.get_default(call_default_factory=True))
            lines.append(f"{key}: {value if isinstance(value, str) else json.dumps(value)}")
    return "\n".join(lines)


def _fields(kind: type[Settings], prefix: str = "") -> Iterator[tuple[str, FieldInfo]]:
    for key, field in kind.model_fields.items():
        if isinstance(field.annotation, type) and issubclass(field.annotation, Settings):
            yield from _fields(field.annotation, f"{key}.")
        else:
            yield prefix + key, field
