"""`--where`: keeping rows by the value of any column."""

import operator
import re

import numpy as np
import pandas as pd

from cfx_dist.data.catalog import Catalog, need_column
from cfx_dist.data.labels import ANSWERS, tidy, to_number
from cfx_dist.errors import UserError, suggest

COMPARISONS = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}


def apply_filter(catalog: Catalog, condition: str) -> None:
    parts = re.fullmatch(r"(.+?)(!=|<=|>=|==?|<|>)(.*)", condition)
    if not parts:
        raise UserError(f"--where '{condition}' is not a filter. Write COLUMN=VALUE, or use !=, <, <=, > or >=.")
    name, sign, wanted = (part.strip() for part in parts.groups())
    known = {"name": catalog.rows["name"], "split": catalog.rows["split"], **dict(catalog.columns.items())}
    column = need_column(map(str, known), name, "--where")
    codes, distinct = pd.factorize(known[column])
    cells = [str(cell) for cell in distinct] + [""]
    if sign in COMPARISONS:
        bound = to_number(wanted)
        if bound is None or np.isnan(bound):
            raise UserError(f"--where '{condition}': {sign} needs a number after it.")
        numbers = [to_number(cell) for cell in cells]
        if None in numbers:
            odd = cells[numbers.index(None)]
            raise UserError(f"--where '{condition}': '{column}' holds '{odd}', which is not a number. Correct it.")
        passes = COMPARISONS[sign](np.array(numbers), bound)
    else:
        meanings = [_meaning(cell) for cell in cells]
        choices = {_meaning(choice): choice for choice in wanted.split("|")}
        for meaning, choice in choices.items():
            if meaning not in meanings:
                absent = f"--where '{condition}': no row has '{choice}' in '{column}'."
                if sign != "!=" and len(choices) == 1:
                    raise UserError(f"{absent} {suggest(choice, cells[:-1][:1000])}")
                catalog.notes.append(absent)
        passes = np.array([meaning in choices for meaning in meanings]) != (sign == "!=")
    catalog.keep(pd.Series(passes[codes], catalog.rows.index), f"not {condition}")


def _meaning(cell: str) -> str:
    """The same for `1`, `1.0` and `yes`, and for `AP` and `ap`."""
    text = tidy(cell).casefold()
    number = ANSWERS.get(text, to_number(text))
    return text if number is None else str(number)
