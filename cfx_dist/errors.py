"""The exceptions that a user is meant to see, and help in wording them."""

import difflib
from collections.abc import Iterable


class UserError(Exception):
    """Something the user can put right. The message names the key or file, the cause and the fix."""


class DamagedFileError(UserError):
    """A stored file is no longer as it was written."""

    def __init__(self, file: object, fix: str) -> None:
        super().__init__(file, fix)

    def __str__(self) -> str:
        return "{} is damaged, missing or changed. {}".format(*self.args)


def suggest(wrong: str, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest choice, or lists the choices when none is near."""
    names = list(choices)
    if near := difflib.get_close_matches(wrong, names, n=1):
        return f"Did you mean '{near[0]}'?"
    return f"Choose from: {', '.join(names[:30])}{', …' if len(names) > 30 else ''}."


def first_line(error: Exception) -> str:
    """What a library's error says, as one sentence. TorchScript puts its cause last, after two tracebacks."""
    lines = str(error).strip().splitlines() or [type(error).__name__]
    return lines[-1 if "TorchScript interpreter" in lines[0] else 0].rstrip(".")[:300] + "."


class WorkerError(Exception):
    """A job's workers failed for a reason that is not the user's."""


def require_version(found: int, newest: int, stored: object) -> None:
    if found > newest:
        raise UserError(f"{stored} was written by a newer cfx-dist. Upgrade cfx-dist to use it.")
