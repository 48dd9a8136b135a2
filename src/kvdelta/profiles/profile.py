"""Profiles: the results of calibration, as immutable safetensors files named by their SHA-256.

A profile is data, not a cache. Calibration is not reproducible, so a lost profile loses every frame made with it.
Each fit is a file of its own. A model's fits that share a name make up what users call one profile.
"""

import dataclasses
import functools
import hashlib
import logging
import os
import re
import shutil
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from numpy.typing import DTypeLike

from kvdelta import arrays
from kvdelta.arrays import CPU, FP32, Array, Device
from kvdelta.cache import Shape
from kvdelta.cache.identity import ModelInfo
from kvdelta.errors import KVDeltaError, ProfileError, VersionError
from kvdelta.format import limits, records
from kvdelta.io import files, names, tensorfile

VERSION = 3  # Profiles are written in this version. Earlier ones are still read.
DEFAULT_NAME = "default"
LEARNED_NAME = "learned"  # For a fit on caches, which is never a default.

_log = logging.getLogger(__name__)
_KEY, _VERSION_KEY = "kvdelta.profile", "kvdelta.version"
_REMEDY = "Import a good copy with `kvdelta profile import`."


@dataclass(frozen=True)
class Network:
    """A Llama-family model, as the integer forward pass needs it."""

    model: ModelInfo
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_dim: int
    windows: tuple[int, ...]  # For each layer; 0 is full attention.
    epsilon: float
    amplitude: float  # What RoPE multiplies keys by, besides rotating them.
    embedding: str  # The digest of the embedding tables, which `derived` caches.
    weights: str  # The digest of the int8 weights, likewise.
    head: bool = False  # Whether it has the output head, which gives the next token's logits.
    unrotated: tuple[int, ...] = ()  # The layers that have no RoPE.


@dataclass(frozen=True)
class Embedding:
    """The input embedding from which `linear` predicts the first layer: its digest, and the epsilon of its norm."""

    digest: str
    epsilon: float


@dataclass(frozen=True)
class ProfileInfo:
    """What a profile says of itself. It is stored as JSON in the file's metadata."""

    predictor: str  # The kind of profile, or *fit*: a predictor's name, "lossy" or "layerwise-lossy".
    name: str
    model: ModelInfo
    shapes: tuple[Shape, ...]
    tokens: int  # How many it was calibrated on.
    tail: int  # Residuals follow Student's t with 2 * tail - 1 degrees of freedom.
    embedding: Embedding | None = None
    network: Network | None = None

    def __post_init__(self) -> None:
        limits.check_limit("layers", len(self.shapes), limits.MAX_LAYERS)
        limits.check_limit("tokens in a vocabulary", self.model.vocabulary, limits.MAX_TOKEN_ID + 1)
        for shape in self.shapes:
            limits.check_limit("channels in a layer", shape.channels, limits.MAX_CHANNELS)
        if not self.shapes:
            raise ValueError("it has no layers")
        if self.model.vocabulary < 1 or any(min(vars(shape).values()) < 1 for shape in self.shapes):
            raise ValueError("its vocabulary or a layer's shape is impossible")

    @property
    def from_caches(self) -> bool:
        """Whether the profile was fitted on caches, with no model. Its frames then name no weights."""
        return not self.model.checkpoint


class Tensors:
    """A profile's tensors under a prefix. Each is checked against the shape that its reader expects."""

    def __init__(self, tensors: Mapping[str, Array], prefix: str = "", device: Device = CPU) -> None:
        self._tensors, self._prefix, self._device = tensors, prefix, device

    def __contains__(self, name: str) -> bool:
        return self._prefix + name in self._tensors

    def under(self, name: str | int) -> "Tensors":
        return Tensors(self._tensors, f"{self._prefix}{name}.", self._device)

    def on(self, device: Device) -> "Tensors":
        return Tensors(self._tensors, self._prefix, device)

    def get(self, name: str, *shape: int | None, dtype: DTypeLike | None = FP32) -> Array:
        """Return a tensor that has this shape and dtype, where None matches any, or raise `ProfileError`."""
        tensor = self._tensors.get(self._prefix + name)
        if tensor is None or tensor.ndim != len(shape) or (dtype is not None and tensor.dtype != dtype):
            raise malformed(f"{self._prefix}{name} is missing or of the wrong type")
        if any(size not in (None, actual) for size, actual in zip(shape, tensor.shape, strict=True)):
            raise malformed(f"{self._prefix}{name} has the wrong shape")
        return arrays.to_device(tensor, self._device, wait=True)

    def all(self) -> dict[str, Array]:
        return dict(self._tensors)


def malformed(cause: str) -> ProfileError:
    return ProfileError(f"The profile is malformed: {cause}. {_REMEDY}")


def prefixed(prefix: str | int, tensors: Mapping[str, Array]) -> dict[str, Array]:
    return {f"{prefix}.{name}": tensor for name, tensor in tensors.items()}


@dataclass(frozen=True)
class Profile:
    """An installed profile. Its tensors are checked against its digest and mapped when they are first needed."""

    digest: str
    path: Path
    info: ProfileInfo

    def tensors(self, device: Device = CPU) -> Tensors:
        return Tensors(self._mapped, device=device)

    @functools.cached_property
    def _mapped(self) -> dict[str, Array]:
        self.check()
        with tensorfile.opened(self.path, ProfileError, _REMEDY) as file:
            return file.arrays()

    def check(self) -> None:
        if _file_digest(self.path) != self.digest:
            raise ProfileError(f"{self.path} is damaged: it no longer matches its digest. {_REMEDY}")


def folder() -> Path:
    return files.data_folder() / "profiles"


def _file_digest(path: Path) -> str:
    """Return a file's SHA-256, which is computed again only if the file's inode, size or times have changed."""
    with files.reporting("read", path):
        status = path.stat()
        return _sha256(path, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


@functools.lru_cache(64)
def _sha256(path: Path, *stamp: int) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while piece := file.read(1 << 20):
            digest.update(piece)
    return digest.hexdigest()


def _read_info(path: Path) -> ProfileInfo:
    with tensorfile.opened(path, ProfileError, _REMEDY) as file:
        metadata = file.metadata
        if _KEY not in metadata:
            raise ValueError("it is not a kvdelta profile")
        if (version := int(metadata.get(_VERSION_KEY, ""))) > VERSION:
            raise VersionError(
                f"{path} has profile version {version}, and this kvdelta reads up to {VERSION}. Upgrade kvdelta."
            )
        return records.from_json(ProfileInfo, metadata[_KEY])


def save(info: ProfileInfo, tensors: Mapping[str, Array]) -> Profile:
    """Write and install a new profile."""
    network = info.network and dataclasses.replace(info.network, model=info.network.model.for_profile())
    info = dataclasses.replace(info, model=info.model.for_profile(), network=network)
    with files.scratch_folder(folder()) as scratch:
        tensorfile.write(scratch / "new", tensors, {_KEY: records.to_json(info), _VERSION_KEY: str(VERSION)})
        return install(scratch / "new")


def install(source: Path, *, oldest: bool = False) -> Profile:
    """Copy a profile's file into the data folder, unless a sound copy is there.

    Of the profiles that share a name, the newest is used. With `oldest`, the copy is dated so that it displaces none.
    """
    info, digest = _read_info(source), _file_digest(source)
    profile = Profile(digest, _path(digest), info)
    if not is_sound(digest):
        files.make_folder(folder())
        with files.atomic_path(profile.path, overwrite=True) as temporary:
            shutil.copyfile(source, temporary)
            if oldest and profile.path.exists():  # A mended copy keeps its place in the order.
                shutil.copystat(profile.path, temporary)
            elif oldest:
                os.utime(temporary, (0, 0))
    return profile


def _path(digest: str) -> Path:
    return folder() / f"{digest}.safetensors"


def is_installed(digest: str) -> bool:
    return is_digest(digest) and files.is_file(_path(digest))


def uninstall(digest: str) -> None:
    if is_installed(digest):
        with files.reporting("remove", _path(digest)):
            _path(digest).unlink(missing_ok=True)


def is_sound(digest: str) -> bool:
    """Whether this machine has an undamaged copy of the profile, even if it is of a later version."""
    return is_installed(digest) and _file_digest(_path(digest)) == digest


def export(profile: Profile, target: Path, overwrite: bool) -> None:
    profile.check()
    with files.atomic_path(target, overwrite) as temporary:
        shutil.copyfile(profile.path, temporary)


def _paths(digest: str) -> list[Path]:
    """Return the files of the profiles whose digests start with `digest`."""
    with files.reporting("read", folder()):
        return [path for path in folder().glob(f"{digest}*.safetensors") if is_digest(path.stem)]


def installed() -> list[Profile]:
    """Return the profiles on this machine that can be read, newest first."""
    found = []
    for path in _paths(""):
        try:
            found.append((path.stat().st_mtime_ns, Profile(path.stem, path, _read_info(path))))
        except (KVDeltaError, OSError) as error:
            _log.info("The profile %s cannot be read, and is passed over. %s", path, error)
    return [profile for _, profile in sorted(found, key=lambda pair: -pair[0])]


def named(name: str, predictor: str, identity: str, helper: str | None = None) -> Profile | None:
    """Return a model's newest profile of this name and kind. `helper` is the digest of its small model's weights."""
    for found in installed():
        info = found.info
        same_helper = helper is None or (info.network is not None and info.network.model.checkpoint == helper)
        same_name = names.normal(info.name) == names.normal(name)
        if same_name and (info.predictor, info.model.identity) == (predictor, identity) and same_helper:
            return found
    return None


def is_digest(text: str) -> bool:
    return re.fullmatch("[0-9a-f]{8,64}", text) is not None


def by_digest(digest: str) -> Profile:
    """Return the profile with this digest, of which the first 8 characters are enough."""
    paths = _paths(digest) if is_digest(digest) else []
    if len(paths) != 1:
        raise ProfileError(
            f"Profile {digest[:16]!r} is missing from {folder()}. Calibrating again cannot replace it: "
            "run `kvdelta profile export` where it was made, and `kvdelta profile import` here."
        )
    return Profile(paths[0].stem, paths[0], _read_info(paths[0]))
