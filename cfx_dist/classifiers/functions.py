"""Classifiers named as `module:function` or `file.py:function`. Needs no torch."""

import importlib
import inspect
import re
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from cfx_dist.errors import UserError

FUNCTION = re.compile(r"(?!hf-hub:)(?P<module>[\w.]+|.+\.py):(?P<name>\w+)")


def anchored_function(address: str) -> str:
    """`address` with a module of the working directory replaced by its file's full path."""
    module, _, name = address.rpartition(":")
    file = Path(module if module.endswith(".py") else f"{module.replace('.', '/')}.py")
    return f"{file.resolve()}:{name}" if module and file.exists() else address


def import_classifier(address: str) -> Callable[..., Any]:
    """What `address` stands for: a model, a function of images, or a function without arguments that builds either."""
    if not FUNCTION.fullmatch(address):
        raise UserError(f"classifier={address} is not of the form module:function.")
    module, _, name = anchored_function(address).rpartition(":")
    if module.endswith(".py"):
        file = Path(module)
        # A file inside a package is imported as part of it, so that its own imports work.
        root = next(folder for folder in file.parents if not (folder / "__init__.py").exists())
        sys.path.append(str(root))
        module = ".".join(file.relative_to(root).with_suffix("").parts)
    try:
        found = getattr(importlib.import_module(module), name)
        if inspect.isfunction(found) or inspect.isclass(found):
            parameters = inspect.signature(found).parameters.values()
            if not any(p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD for p in parameters):
                found = found()
    except Exception as error:  # the user's own code may raise anything
        raise UserError(f"classifier={address} failed: {type(error).__name__}: {error}") from None
    if not callable(found):
        raise UserError(f"classifier={address} gave a {type(found).__name__}. Return the model from it.")
    return found
