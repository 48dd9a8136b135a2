"""Which of this machine's profiles and derived weights nothing is known to need."""

from collections.abc import Container
from pathlib import Path
from typing import NamedTuple

from kvdelta.io import files
from kvdelta.profiles import derived, profile


class Unused(NamedTuple):
    path: Path
    size: int
    what: str
    is_profile: bool  # Otherwise it can be derived again.


def unused(needed: Container[str | None]) -> list[Unused]:
    """A profile stays if its digest is `needed`, or if it is the newest of its name for its model and its fit."""
    found, latest, wanted = [], set[object](), set[str]()
    with files.reporting("read", files.data_folder()):
        for each in profile.installed():
            info = each.info
            kind = info.name, info.predictor, info.model.identity, info.network and info.network.model.checkpoint
            if each.digest in needed or kind not in latest:
                wanted |= {info.embedding.digest} if info.embedding else set()
                wanted |= {info.network.embedding, info.network.weights} if info.network else set()
            else:
                what = f"profile {each.digest[:12]}: {info.predictor} for {info.model.name}, named {info.name}"
                found.append(Unused(each.path, each.path.stat().st_size, what, True))
            latest.add(kind)
        for path in sorted(derived.folder().glob(f"{'[0-9a-f]' * 32}.safetensors")):
            if path.stem not in wanted:
                found.append(Unused(path, path.stat().st_size, f"derived weights {path.stem[:12]}", False))
    return found
