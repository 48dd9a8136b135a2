"""The texts of an evaluation. Those that are scored and those that are fitted on have nothing in common."""

import inspect
import itertools
from collections.abc import Iterator, Sequence
from importlib import import_module, resources
from pathlib import Path

from kvdelta.io import files

# The built-in text is the source of these modules, none of which a calibration or a fit uses.
_SCORED_MODULES = ("pdb", "doctest", "configparser", "pickle", "tarfile", "logging", "inspect", "pydoc", "mailbox")
_FITTED_MODULES = ("argparse", "difflib", "statistics")
_FITTED_CHARACTERS = 3000  # Prose and code take turns, in pieces of this length.


def _source(modules: tuple[str, ...]) -> str:
    return "\n".join(inspect.getsource(import_module(name)) for name in modules)


def by_name(paths: Sequence[Path]) -> dict[str, str]:
    """Read the texts to score, or with no paths the built-in one. Files of one name go by their whole paths."""
    names = [path.name for path in paths]
    found = {str(x) if names.count(x.name) > 1 else x.name: files.read_text(files.expanded(x)) for x in paths}
    return found or {"built-in": _source(_SCORED_MODULES)}


def for_fitting() -> Iterator[str]:
    """Yield pieces of prose and of code in turn."""
    prose = (resources.files("kvdelta.fitting") / "text" / "prose.txt").read_text(encoding="utf-8")
    code = _source(_FITTED_MODULES)
    starts = range(0, len(prose), _FITTED_CHARACTERS)
    code_starts = itertools.count(0, len(code) // len(starts))
    for at, code_at in zip(starts, code_starts, strict=False):
        yield from (prose[at : at + _FITTED_CHARACTERS], code[code_at : code_at + _FITTED_CHARACTERS])
