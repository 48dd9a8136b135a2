"""Finding the profiles and derived weights on this machine that nothing is known to need."""

from collections.abc import Container
from pathlib import Path
from typing import NamedTuple

from kvdelta.io import files
from kvdelta.profiles import derived, profile


class Unused(NamedTuple):
    path: Path
    size: int
    what: str  # A description for the user.
    is_profile: bool  # If not, it holds weights that can be derived again.


def unused(needed: Container[str | None]) -> list[Unused]:
    """Return the files that can go. A profile stays if it is `needed`, or the newest of its name, model and kind."""
    found, latest, wanted = [], set[object](), set[str]()
    with files.reporting("read", files.data_folder()):
        for each in profile.installed():
            info = each.info
            kind = info.name, info.predictor, info.model.identity, info.network and info.network.model.checkpoint
            if each.digest in needed or kind not in latest:
                if info.embedding:
                    wanted.add(info.embedding.digest)
                if info.network:
                    wanted |= {info.network.embedding, info.network.weights}
            else:
                what = f"profile {each.digest[:12]}: {info.predictor} for {info.model.name}, named {info.name}"
                found.append(Unused(each.path, each.path.stat().st_size, what, True))
            latest.add(kind)
        for path in sorted(derived.folder().glob(f"{'[0-9a-f]' * 32}.safetensors")):
            if path.stem not in wanted:
                found.append(Unused(path, path.stat().st_size, f"derived weights {path.stem[:12]}", False))
    return found
