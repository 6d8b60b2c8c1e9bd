"""Binds a model's path to one revision, so that the weights that are read and the variant belong together."""

import dataclasses
import os
from pathlib import Path

from stoke import _lease

from ._errors import Unshareable


@dataclasses.dataclass(frozen=True)
class Source:
    path: str  # A folder whose files are those of one revision, or unreadable.
    part: str  # Where that folder lies in its model. A model's checkpoints all have one revision.


def resolve(model: str) -> Source:
    if not os.path.isdir(model):
        raise Unshareable(f"{model} is not a folder; name the model by its path under Stoke's mount")
    real = os.path.realpath(model)
    for path in (os.path.abspath(model), real):
        volume = _lease.volume_of(path)
        if volume is not None:  # A volume never changes its revision.
            return Source(path, str(Path(path).relative_to(volume)))
    described = _lease.describe(real)
    return _at_revision(Path(real), described["model"], described["revision"])


def is_replaced(model: str, source: Source) -> bool:
    try:
        return resolve(model) != source
    except (Unshareable, _lease.StokeError):
        return False


def _at_revision(path: Path, model: str, revision: str) -> Source:
    """The plain path is not enough: while other loads run, it can show an older revision than the daemon names."""
    mount = next(folder for folder in (path, *path.parents) if os.path.ismount(folder))
    part = Path(*path.relative_to(mount).parts[len(Path(model).parts) :])
    exact = mount / f"{model}@{revision}" / part
    if not exact.is_dir():
        raise Unshareable(f"{path} is not on the mount of the daemon at {_lease.default_socket()}")
    return Source(str(exact), str(part))
