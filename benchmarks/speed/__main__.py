"""Times each interface beside its baseline, and prints the ratios and peak memory.

python benchmarks/speed OUT [--parts …] [--shapes 64x1 128x1 320x1 128x3] [--images 2000] [--seconds 3]

It uses the GPU if there is one. The part `ray` is left out where Ray is not installed.
Data and models are kept in OUT for the next time.
"""

import resource
import sys
from concurrent.futures import ProcessPoolExecutor
from importlib.util import find_spec
from multiprocessing import get_context
from pathlib import Path

sys.path.append(str(Path(__file__).parent.parent))

from common import command_line, hardware, print_header, print_row, quietly

PARTS = {
    "load": "data:loading",
    "pack": "data:packing",
    "train": "training:step",
    "ray": "training:through_ray",
    "explainer": "inference:explainer",
    "explain": "inference:command",
    "search": "inference:prototype_search",
    "start": "inference:start_up",
}
COMMANDS = ("pack", "ray", "explain", "start")


def make_inputs(part, *arguments):
    from case import Case
    from inference import generator

    with quietly():
        case = Case(*arguments)
        return generator(case) if part in ("explainer", "explain", "start") else case.shards


def in_new_process(function, *arguments):
    with ProcessPoolExecutor(1, get_context("fork")) as pool:
        return pool.submit(function, *arguments).result()


def measure(part, *arguments):
    """Its rows, and the peak memory of its largest process. That includes a baseline that runs in the same one."""
    from case import Case

    module, function = PARTS[part].split(":")
    with quietly():
        rows = list(getattr(__import__(module), function)(Case(*arguments)))
    timed = resource.RUSAGE_CHILDREN if part in COMMANDS else resource.RUSAGE_SELF
    return rows, resource.getrusage(timed).ru_maxrss // 1024


def main():
    parser = command_line(__doc__)
    parser.add_argument("out", type=Path)
    parser.add_argument(
        "--parts", nargs="+", choices=PARTS, default=[p for p in PARTS if p != "ray" or find_spec("ray")]
    )
    parser.add_argument("--shapes", nargs="+", default=["64x1", "128x1", "320x1", "128x3"], help="SIDExCHANNELS")
    parser.add_argument("--images", nargs="+", type=int, default=[2000])
    parser.add_argument("--seconds", type=float, default=3, help="how long to repeat each timing")
    options = parser.parse_args()

    print(hardware())
    print_header("Shape", "Images", "What", "Ours", "Baseline", "Its figure", "Ratio", "Peak MB")
    for part in options.parts:
        for shape in options.shapes[: 1 if part in ("ray", "search", "start") else None]:
            for count in options.images:
                arguments = options.out.resolve(), *map(int, shape.split("x")), count, options.seconds
                in_new_process(make_inputs, part, *arguments)
                rows, peak = in_new_process(measure, part, *arguments)
                for what, ours, baseline, theirs in rows:
                    ratio = f"{ours / theirs:.2f}×" if theirs else ""
                    figures = [f"{value:,.0f}" if value >= 100 else f"{value:.3g}" for value in (ours, theirs)]
                    print_row(shape, count, what, figures[0], baseline, figures[1] if theirs else "", ratio, peak)


if __name__ == "__main__":
    main()
