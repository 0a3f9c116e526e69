"""Peak memory of `cfx explain` on ever larger originals."""

import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
from common import command_line, hardware, print_header, print_row
from PIL import Image

COUNT = 256
FORMS = {"JPEG": (".jpg", 255, np.uint8), "PNG": (".png", 255, np.uint8), "12-bit PNG": (".png", 4095, np.uint16)}


def peak_of(*arguments):
    """In MB. It is sampled, since a child's `ru_maxrss` starts from its parent's."""
    command = psutil.Popen([sys.executable, "-m", "cfx_dist", *arguments], stdout=subprocess.DEVNULL)
    peak = 0
    while command.poll() is None:
        peak = max(peak, command.memory_info().rss)
        time.sleep(0.005)
    assert command.returncode == 0
    return peak // 10**6


def main():
    parser = command_line(__doc__)
    parser.add_argument("model")
    parser.add_argument("--megapixels", nargs="+", type=float, default=[0.1, 3, 12])
    options = parser.parse_args()
    print(hardware())
    print_header("Originals", "Megapixels", "Peak MB")
    for name, (suffix, white, dtype) in FORMS.items():
        for megapixels in options.megapixels:
            side = round((1e6 * megapixels) ** 0.5)
            with tempfile.TemporaryDirectory() as folder:
                first = Path(folder, f"0{suffix}")
                Image.fromarray(np.tile(np.linspace(0, white, side).astype(dtype), (side, 1))).save(first)
                for number in range(1, COUNT):
                    Path(folder, f"{number}{suffix}").hardlink_to(first)
                print_row(name, str(megapixels), peak_of("explain", options.model, folder, "--out", f"{folder}/out"))


if __name__ == "__main__":
    main()
