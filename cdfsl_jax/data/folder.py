"""`folder`: one subfolder for each class."""

from pathlib import Path

from cdfsl_jax.data.listing import SPLIT_NAMES, Listing, Request
from cdfsl_jax.data.scanning import class_folders, images_under, is_image, list_folder
from cdfsl_jax.errors import abridge, require

_MAX_DESCENT = 4


def list_class_folders(request: Request) -> Listing:
    root = request.root
    folder = _descend(request)
    names, files = list_folder(folder)
    require(
        names, f"{folder} has no subfolders. Set data.root to a folder with one subfolder of images for each class."
    )
    warnings = []
    if folder != root:
        warnings.append(f"The classes are the subfolders of {folder}.")
    if loose := [name for name in files if is_image(name)]:
        warnings.append(f"These images are in no class folder and are left out: {abridge(loose, 3)}.")
    classes = class_folders(root, folder, names)
    depth_of_own_images = len(folder.relative_to(root).parts) + 1
    if any(classes.values()) and all(p.count("/") > depth_of_own_images for paths in classes.values() for p in paths):
        warnings.append(f"{abridge(names, 3)} hold only further folders. If they are not classes, lower data.root.")
    return Listing(classes, warnings)


def _descend(request: Request) -> Path:
    """Steps into a lone folder that wraps the classes, and into the chosen one of `train`, `val` and `test`."""
    folder = request.root
    for _ in range(_MAX_DESCENT):
        filled = [name for name in list_folder(folder)[0] if any(images_under(folder, name))]
        wrappers = [name for name in filled if list_folder(folder / name)[0]]
        splits = {split: name for split, names in SPLIT_NAMES.items() for name in wrappers if name.lower() in names}
        if len(filled) == len(wrappers) == 1:
            folder /= wrappers[0]
        elif len(splits) > 1 or (splits and len(filled) == 2):
            require(
                request.split in splits,
                f"{folder} is divided into {abridge(filled)}, with no classes for data.split={request.split}. "
                f"Set data.split to {' or '.join(splits)}.",
            )
            folder /= splits[request.split]
        else:
            break
    return folder
