"""From a recipe's name or file, and `key=value` overrides, to validated settings."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import yaml

from cfx_dist.config.registry import METHOD_SETTINGS
from cfx_dist.config.run import RunSettings
from cfx_dist.errors import UserError, suggest
from cfx_dist.storage import Location

RECIPES = Path(__file__).parent.parent / "recipes"
MAX_YAML_BYTES = 100_000
MAX_YAML_DEPTH = 10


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


def parse_overrides(arguments: Iterable[str]) -> dict[str, str]:
    overrides = {}
    for argument in arguments:
        key, separator, value = argument.partition("=")
        if not separator or not key:
            raise UserError(f"'{argument}' is not a setting. Write settings as key=value, such as steps=2000.")
        overrides[key] = value
    return overrides


def flatten(values: Mapping[str, Any]) -> dict[str, Any]:
    """Nested settings as dotted keys, with `classifier` spelled out as `classifier.path`."""
    flat: dict[str, Any] = {}
    for key, value in values.items():
        if isinstance(value, Mapping):
            flat |= {f"{key}.{inner}": item for inner, item in flatten(value).items()}
        else:
            flat["classifier.path" if key == "classifier" else key] = value
    return flat


def method_settings(values: Mapping[str, Any]) -> type[RunSettings]:
    method = str(values.get("method"))
    if method not in METHOD_SETTINGS:
        raise UserError(f"method={method}: a recipe must name its method. {suggest(method, METHOD_SETTINGS)}")
    return METHOD_SETTINGS[method]


def build_settings(*layers: Mapping[str, Any]) -> RunSettings:
    """Settings from mappings, each overriding those before it."""
    flat: dict[str, Any] = {}
    for layer in layers:
        flat |= flatten(layer)
    nested: dict[str, Any] = {}
    for key, given in flat.items():
        value = os.fspath(given) if isinstance(given, os.PathLike) else given
        if isinstance(value, str) and value in ("null", "~"):
            value = None
        outer, dot, inner = key.partition(".")
        if dot and outer == "classifier":
            nested.setdefault(outer, {})[inner] = value
        else:
            nested[key] = value
    return method_settings(flat).parse(nested)


def read_recipe(recipe: str | os.PathLike[str]) -> dict[str, Any]:
    """The values in a packaged recipe or a YAML file."""
    name, known = os.fspath(recipe), packaged()
    file = Location.of(known.get(name, name))
    if not file.exists() or file.is_dir():
        raise UserError(f"'{name}' is neither a recipe nor a YAML file. {suggest(name, known)}")
    return read_yaml(file)


def load_settings(recipe: str | os.PathLike[str], overrides: Mapping[str, Any]) -> RunSettings:
    return build_settings(read_recipe(recipe), overrides)


def to_yaml(settings: RunSettings) -> str:
    values = settings.model_dump(exclude_none=True)
    return yaml.safe_dump(values, sort_keys=False, allow_unicode=True, default_flow_style=None)
