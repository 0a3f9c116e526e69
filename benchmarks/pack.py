"""How fast `cfx pack` is, and how its dry run grows with a table.

python benchmarks/pack.py speed [--images FOLDER] [--size 320]
python benchmarks/pack.py table [--rows 500000 1000000 2000000]
"""

import argparse
import os
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import joblib
import numpy as np
from PIL import Image

from cfx_dist.config.pack import PackSettings
from cfx_dist.console import redirected
from cfx_dist.data.images import encode_image, list_images, load_image
from cfx_dist.data.layouts import CHEXPERT_FINDINGS
from cfx_dist.data.pack import pack
from cfx_dist.data.phantom import draw
from cfx_dist.storage import Location

TIMED_ALONE = 1500


def make_images(folder: Path, count: int) -> Path:
    """Phantoms as JPEG files of the size of CheXpert-small's."""
    folder.mkdir()
    for number in range(count):
        if number < 50:
            image = draw(np.random.default_rng(number), 390, effusion=number % 2 == 1, tag=False).image
            Image.fromarray(image[35:355, :, 0]).save(folder / f"{number}.jpg", quality=95)
        else:
            os.link(folder / f"{number % 50}.jpg", folder / f"{number}.jpg")
    return folder


def speed(images: Path, size: int, out: Path) -> None:
    start = time.perf_counter()
    with redirected(lambda event: None):
        manifest = pack(images, out, PackSettings(size=str(size)))
    seconds = time.perf_counter() - start
    assert manifest is not None
    names = list_images(Location.of(images))
    files = [(images / name).read_bytes() for name in names[:: max(1, len(names) // TIMED_ALONE)]]
    start = time.process_time()
    for data in files:
        encode_image(load_image(data, "", manifest.shape, manifest.fit), manifest.extension)
    alone, cores = len(files) / (time.process_time() - start), joblib.cpu_count()
    print(f"decoding, resizing and encoding alone: {alone:,.0f} images/s on one core")
    print(f"pack: {len(names):,} images in {seconds:.1f} s, {len(names) / seconds:,.0f} images/s on {cores} cores")
    print(f"ratio: {len(names) / seconds / (alone * cores):.2f}")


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
    with redirected(lambda event: None):
        pack(file, file.parent / "out", PackSettings(dry_run=True, finding="Pleural Effusion", where=["AP/PA=AP"]))
    return time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["speed", "table"])
    parser.add_argument("--images", type=Path, help="a folder of images; default: generated ones")
    parser.add_argument("--count", type=int, default=8000, help="how many images to generate")
    parser.add_argument("--size", type=int, default=320)
    parser.add_argument("--rows", type=int, nargs="+", default=[500_000, 1_000_000, 2_000_000])
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        if options.what == "speed":
            speed(options.images or make_images(scratch / "in", options.count), options.size, scratch / "out")
            return
        for rows in options.rows:
            make_table(scratch / "train.csv", rows)
            with ProcessPoolExecutor(1, get_context("spawn")) as fresh:
                seconds, megabytes = fresh.submit(dry_run, scratch / "train.csv").result()
            print(f"{rows:>9,} rows: {seconds:.1f} s, {megabytes:,.0f} MB")


if __name__ == "__main__":
    main()
