"""How the time and memory of `cfx pack --dry-run` grow with a label table.

python benchmarks/long_table.py [--rows 500000 1000000 2000000]
"""

import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
from common import command_line, quietly

from cfx_dist.config.pack import PackSettings
from cfx_dist.packing.pipeline import pack
from cfx_dist.packing.sources.chest_xray import CHEXPERT_FINDINGS


def make_table(file: Path, rows: int) -> None:
    """A table in CheXpert's layout, with three images for each patient."""
    rng = np.random.default_rng(0)
    findings = [",".join(cells) for cells in rng.choice(["1.0", "0.0", "-1.0", ""], (997, len(CHEXPERT_FINDINGS)))]
    with file.open("w") as table:
        table.write(f"Path,Sex,Age,Frontal/Lateral,AP/PA,{','.join(CHEXPERT_FINDINGS)}\n")
        for row in range(rows):
            path = f"CheXpert-v1.0-small/train/patient{row // 3:07d}/study{row % 3}/view1_frontal.jpg"
            table.write(f"{path},Female,{row % 90},Frontal,{'AP' if row % 7 else 'PA'},{findings[row % 997]}\n")


def dry_run(file: Path) -> tuple[float, float]:
    """Seconds, and the process's peak memory in MB (on Linux)."""
    start = time.perf_counter()
    with quietly():
        pack(file, file.parent / "out", PackSettings(dry_run=True, finding="Pleural Effusion", where=["AP/PA=AP"]))
    return time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def main() -> None:
    parser = command_line(__doc__)
    parser.add_argument("--rows", type=int, nargs="+", default=[500_000, 1_000_000, 2_000_000])
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        table = Path(scratch, "train.csv")
        for rows in options.rows:
            make_table(table, rows)
            with ProcessPoolExecutor(1, get_context("spawn")) as fresh:
                seconds, megabytes = fresh.submit(dry_run, table).result()
            print(f"{rows:>9,} rows: {seconds:.1f} s, {megabytes:,.0f} MB")


if __name__ == "__main__":
    main()
