"""Classifiers named as `module:function` or `file.py:function`. Needs no torch."""

import importlib
import inspect
import re
import sys
import zlib
from collections.abc import Callable
from contextlib import suppress
from importlib.util import find_spec, module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Any

from cfx_dist.errors import UserError
from cfx_dist.storage.location import Location

FUNCTION = re.compile(r"(?!hf-hub:)(?P<module>[\w.]+|.+\.py):(?P<name>\w+)")


def absolute(path: str) -> str:
    """The path or `module:function` of something that exists, so that it means the same in any working directory."""
    if function := FUNCTION.fullmatch(path):
        module = function["module"]
        file = Path(module if module.endswith(".py") else f"{module.replace('.', '/')}.py")
        return f"{file.resolve()}:{function['name']}" if file.exists() else path
    return str(Location.of(path)) if Location.of(path).exists() else path


def _import_file(file: Path) -> ModuleType:
    """A file inside a package is imported as part of it, so that its own imports work."""
    file = file.resolve(strict=True)
    root = next(folder for folder in file.parents if not (folder / "__init__.py").exists())
    sys.path += [str(root)] * (str(root) not in sys.path)
    name = ".".join(file.relative_to(root).with_suffix("").parts)
    with suppress(ImportError, ValueError):
        if (usual := find_spec(name)) and usual.origin and Path(usual.origin).resolve() == file:
            return importlib.import_module(name)
    # The name belongs to another module, such as a `model.py` in another folder.
    spec: Any = spec_from_file_location(f"{name}_{zlib.crc32(bytes(file)):x}", file)
    if spec.name not in sys.modules:
        sys.modules[spec.name] = module_from_spec(spec)
        spec.loader.exec_module(sys.modules[spec.name])
    return sys.modules[spec.name]


def import_classifier(address: str) -> Callable[..., Any]:
    """What `address` stands for: a model, a function of images, or a function without arguments that builds either."""
    if not FUNCTION.fullmatch(address):
        raise UserError(f"classifier={address} is not of the form module:function.")
    module, _, name = absolute(address).rpartition(":")
    try:
        found = getattr(_import_file(Path(module)) if module.endswith(".py") else importlib.import_module(module), name)
        if inspect.isfunction(found) or inspect.isclass(found):
            parameters = inspect.signature(found).parameters.values()
            if not any(p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD for p in parameters):
                found = found()
    except Exception as error:  # the user's own code may raise anything
        raise UserError(f"classifier={address} failed: {type(error).__name__}: {error}") from None
    if not callable(found):
        raise UserError(f"classifier={address} gave a {type(found).__name__}. Return the model from it.")
    return found
