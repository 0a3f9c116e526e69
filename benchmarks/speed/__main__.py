"""Times each interface beside its baseline, and prints the ratios and peak memory.

python benchmarks/speed OUT [--parts …] [--shapes 64x1 128x1 320x1 128x3] [--images 2000] [--seconds 3]

It uses the GPU if there is one. Only the part `ray` needs Ray. Data and models are kept in OUT for the next time.
"""

import argparse
import resource
import sys
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

sys.path.append(str(Path(__file__).parent.parent))

from common import hardware, print_header, print_row, quietly

PARTS = {
    "load": "data:loading",
    "pack": "data:packing",
    "train": "training:step",
    "ray": "training:through_ray",
    "explainer": "inference:explainer",
    "explain": "inference:command",
    "start": "inference:start_up",
}


def measure(part, *arguments):
    """In a process of its own, so that the peak memory is this part's."""
    from case import Case

    module, function = PARTS[part].split(":")
    with quietly():
        rows = list(getattr(__import__(module), function)(Case(*arguments)))
    return rows, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--shapes", nargs="+", default=["64x1", "128x1", "320x1", "128x3"], help="SIDExCHANNELS")
    parser.add_argument("--images", nargs="+", type=int, default=[2000])
    parser.add_argument("--seconds", type=float, default=3, help="how long to repeat each timing")
    options = parser.parse_args()

    print(hardware())
    print_header("Shape", "Images", "What", "Ours", "Baseline", "Its figure", "Ratio", "Peak MB")
    for part in options.parts:
        for shape in options.shapes[: 1 if part in ("ray", "start") else None]:
            for count in options.images:
                arguments = options.out.resolve(), *map(int, shape.split("x")), count, options.seconds
                with ProcessPoolExecutor(1, get_context("fork")) as pool:
                    rows, peak = pool.submit(measure, part, *arguments).result()
                for what, ours, baseline, theirs in rows:
                    ratio = f"{ours / theirs:.2f}×" if theirs else ""
                    figures = [f"{value:,.0f}" if value >= 100 else f"{value:.3g}" for value in (ours, theirs)]
                    print_row(shape, count, what, figures[0], baseline, figures[1] if theirs else "", ratio, peak)


if __name__ == "__main__":
    main()
