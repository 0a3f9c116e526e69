"""`cfx pack --masks`: the file that marks each image's region of interest."""

import posixpath
import re

import pandas as pd

from cfx_dist.data.discovery import image_files
from cfx_dist.errors import UserError
from cfx_dist.packing.catalog import Catalog
from cfx_dist.packing.samples import MASK, Files
from cfx_dist.packing.scanning import scan_files
from cfx_dist.parallel import Mapper
from cfx_dist.storage.location import Location

_ENDING = re.compile(r"[-_. ](mask|seg|segmentation|roi|gt)$")


def attach_masks(catalog: Catalog, folder: Location, mapper: Mapper) -> None:
    """Give each row the name of its mask, empty if it has none, and that file's hash."""
    if len(catalog.shape or ()) == 1:
        raise UserError("--masks is for images, and this data holds vectors.")
    if not folder.is_dir():
        raise UserError(f"--masks {folder} is not a folder.")
    files: dict[str, str] = {}
    for name in image_files(folder, folder.stats()):
        if (other := files.setdefault(_key(name), name)) != name:
            raise UserError(f"--masks: {other} and {name} would belong to the same image. Merge them, or keep one.")
    images = catalog.rows["name"]
    names = images.map(lambda image: next((files[end] for end in _endings(_key(image)) if end in files), ""))
    if (found := names[names != ""]).empty:
        raise UserError(
            f"--masks: no file in {folder} is named after an image. "
            f"That of {images.iloc[0]} would be {posixpath.basename(_key(images.iloc[0]))}.png."
        )
    if found.duplicated().any():
        first, second = images[names == (shared := found[found.duplicated()].iloc[0])].iloc[:2]
        raise UserError(f"--masks: {shared} fits both {first} and {second}. Give the masks the images' sub-folders.")
    if len(found) < len(names):
        catalog.notes.append(f"{len(names) - len(found):,} images have no mask, such as {images[names == ''].iloc[0]}.")
    hashes = pd.Series(scan_files(Files(folder), found, mapper, "Reading the masks")[0], found.index)
    catalog.rows = catalog.rows.assign(**{MASK: names}, mask_content=hashes.reindex(names.index, fill_value=0))


def _key(name: str) -> str:
    return _ENDING.sub("", posixpath.splitext(name)[0].casefold())


def _endings(path: str) -> list[str]:
    parts = path.split("/")
    return ["/".join(parts[start:]) for start in range(len(parts))]
