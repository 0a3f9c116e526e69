"""Recipes: from a name or file and `key=value` overrides to validated settings, and back to text."""

import json
import os
import textwrap
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml
from pydantic.fields import FieldInfo

from cfx_dist.config.base import Settings, flatten, is_path
from cfx_dist.config.registry import settings_class
from cfx_dist.config.run import JobSettings, RunSettings, UnresolvedSettings, unresolved_class
from cfx_dist.errors import UserError, suggest
from cfx_dist.storage.location import Location

RECIPES = Path(__file__).parent.parent / "recipes"
MAX_YAML_BYTES = 100_000
MAX_YAML_DEPTH = 10
# What format 1 did, in the settings that it lacks.
FORMAT_1 = {
    "effort": "high",
    "twin_size": 0,
    "detail_bands": 0,
    "consistency_margin": 12.0,
    "consistency_share": 1.0,
    "clipping_weight": 0.0,
    "clipping_limit": 1.0,
    "classifier.channel_order": "rgb",
}


def packaged(folder: Path = RECIPES) -> dict[str, Path]:
    files = sorted(folder.rglob("*.yaml"), key=lambda file: (len(file.parts), file))
    return {file.relative_to(folder).with_suffix("").as_posix(): file for file in files}


def read_yaml(file: Location) -> dict[str, Any]:
    """A small YAML mapping. Values stay text, for pydantic to read: as YAML, `010` is 8 and `no` is false."""
    if file.size() > MAX_YAML_BYTES:
        raise UserError(f"{file} is over {MAX_YAML_BYTES:,} bytes, too large for a settings file. Check the path.")
    content = file.read()
    try:
        depth = 0
        for event in yaml.parse(content):
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            if depth > MAX_YAML_DEPTH:
                raise UserError(f"{file} is nested more than {MAX_YAML_DEPTH} deep. Settings need three at most.")
            if isinstance(event, yaml.AliasEvent):
                raise UserError(f"{file} uses the alias *{event.anchor}. Write the value out instead.")
        values = yaml.load(content, _TextLoader)
    except yaml.YAMLError as error:
        raise UserError(f"{file} is not valid YAML: {' '.join(str(error).split())}") from None
    if not isinstance(values, dict):
        raise UserError(f"{file} must hold `key: value` lines.")
    return values


class _TextLoader(yaml.BaseLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        keys = [key.value for key, _ in node.value]
        if twice := [key for key in keys if keys.count(key) > 1]:
            raise yaml.YAMLError(f"'{twice[0]}' is set twice. Keep one.")
        return super().construct_mapping(node, deep)


def merged(*layers: Mapping[str, Any]) -> dict[str, Any]:
    """Mappings as one, each overriding those before it, with the classifier's settings nested."""
    nested: dict[str, Any] = {}
    for key, given in (item for layer in layers for item in flatten(layer).items()):
        value = os.fspath(given) if isinstance(given, os.PathLike) else given
        if isinstance(value, str) and value in ("null", "~"):
            value = None
        outer, dot, inner = key.partition(".")
        if dot and outer == "classifier":
            nested.setdefault(outer, {})[inner] = value
        else:
            nested[key] = value
    return nested


def build_settings(*layers: Mapping[str, Any]) -> UnresolvedSettings:
    values = merged(*layers)
    return unresolved_class(settings_class(values.get("method"))).parse(values)


def filled_from(stored: Mapping[str, Any], settings: UnresolvedSettings, keys: list[str]) -> UnresolvedSettings:
    """`settings` with the `stored` values for those of `keys` that it leaves open."""
    values = settings.dotted()
    return build_settings(values, {key: stored.get(key) for key in keys if values.get(key, "") is None})


def restore_settings(stored: Mapping[str, Any], overrides: Mapping[str, Any]) -> RunSettings:
    """Resolved settings that were stored, by this release or an earlier one."""
    return settings_class(stored.get("method")).parse(merged(added_since(stored), stored, overrides))


def added_since(stored: Mapping[str, Any]) -> dict[str, Any]:
    """The values that a run's or a sweep's `stored` settings imply, if they are from before those could be set."""
    keys = settings_class(stored.get("method")).dotted_keys()
    implied = ({} if "effort" in stored else FORMAT_1) | ({} if "marks" in stored else {"marks": False})
    return {key: value for key, value in implied.items() if key in keys}


def read_recipe(recipe: str | os.PathLike[str]) -> dict[str, Any]:
    """The values in a packaged recipe or a YAML file."""
    name, known = os.fspath(recipe), packaged()
    file = Location.of(known.get(name, name))
    if not file.exists() or file.is_dir():
        raise UserError(f"'{name}' is neither a recipe nor a YAML file. {suggest(name, known)}")
    return read_yaml(file)


def load_settings(recipe: str | os.PathLike[str], overrides: Mapping[str, Any]) -> UnresolvedSettings:
    return build_settings(read_recipe(recipe), overrides)


def to_yaml(settings: JobSettings) -> str:
    values = settings.model_dump(exclude_none=True)
    return yaml.safe_dump(values, sort_keys=False, allow_unicode=True, default_flow_style=None)


def list_recipes() -> str:
    recipes = packaged()
    width = max(map(len, recipes))
    summaries = {name: file.read_text().partition("\n")[0].lstrip("# ") for name, file in recipes.items()}
    return "\n".join(f"{name:{width}}  {summary}" for name, summary in summaries.items())


def describe_recipe(name: str) -> str:
    """The recipe as YAML that `cfx train` takes. A value of null is chosen for you."""
    given = flatten(read_recipe(name))
    fields, lines = dict(_fields(unresolved_class(settings_class(given.get("method"))))), []
    for key in sorted(fields, key=lambda key: key in RunSettings.OPERATIONAL and not is_path(key)):  # hardware last
        field = fields[key]
        lines += [f"# {line}" for line in textwrap.wrap(" ".join((field.description or "").split()), 108)]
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
