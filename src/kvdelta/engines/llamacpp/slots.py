"""Parsing slot files, in which llama.cpp saves one sequence's cache. docs/format.md has the layout.

A file does not say whether its cells have an extension, whether it has values, or which sections follow. So each
possibility is tried, and the one that accounts for every byte is taken.
"""

import contextlib
import itertools
import struct
from dataclasses import dataclass, field

import numpy as np

from kvdelta.arrays import FP16, Array
from kvdelta.engines.llamacpp.forms import (
    CURRENT_VERSION,
    MAGIC,
    TYPES,
    VERSIONS,
    AttentionForm,
    Form,
    PartForm,
    RecurrentForm,
)
from kvdelta.format import limits
from kvdelta.io.mapped import array_at

CHECKPOINTS, DRAFT = b"SCKP", b"SDFT"  # What the appendices start with.
_MOST_STREAMS, _MOST_CHECKPOINTS = 4096, 4096
STATE_OPENING = struct.pack("<Ii", 0xAF143CD8, 0)  # An appendix's sections follow a magic number and a sequence id.
_MOST_DRAFTED = 1024  # A draft model's cache may still have the cells of tokens that it guessed.


class UnknownLayout(Exception):
    """The file is not laid out as this module expects. The message says how."""


class Empty(UnknownLayout):
    """The slot held nothing."""


@dataclass(frozen=True)
class Attention:
    form: AttentionForm
    positions: Array  # Each cell's position. Cells are in the order of the server's buffer.
    keys: list[Array]  # [cells, channels] of a float type, or [cells, bytes] of blocks.
    values: list[Array]
    rows: slice  # Where all the keys and values are in the file.

    def is_finite(self, cells: Array) -> bool:
        """Whether none of these cells holds a NaN or an infinity. In a quantised block only the scale could."""
        parts = zip((*self.form.keys, *self.form.values), (*self.keys, *self.values), strict=True)
        floats = (x.view(FP16)[:, :: form.type.size // 2] if form.type.is_quantised else x for form, x in parts)
        return all(_is_finite(part[cells]) for part in floats)


@dataclass(frozen=True)
class Recurrent:
    form: RecurrentForm
    position: int  # The position of the last token that the state has seen.
    parts: list[Array]

    def is_finite(self) -> bool:
        return all(map(_is_finite, self.parts))


@dataclass
class Sections:
    attention: list[Attention] = field(default_factory=list)
    recurrent: Recurrent | None = None

    @property
    def length(self) -> int:
        """The number of tokens that the model had run, which is one more than the last cell's position."""
        return 1 + (self.recurrent.position if self.recurrent else int(self.attention[0].positions.max()))


def _is_finite(part: Array) -> bool:
    """Compare the bits as integers, which is many times quicker than NumPy's own test of 16-bit floats."""
    # Without its sign, no finite element is as large as infinity. A format that has none turns it into its NaN.
    bits, infinity = (x.view(f"u{x.itemsize}") for x in (part, np.array(np.inf).astype(part.dtype)))
    return bool((bits & (1 << 8 * part.itemsize - 1) - 1).max(initial=0) < infinity)


@dataclass
class SlotFile(Sections):
    """A parsed slot file. Its arrays are views of the file, not copies."""

    version: int = 0
    tokens: Array = field(default_factory=lambda: np.empty(0, np.int64))
    # The sliding and recurrent sections at earlier points, by the number of tokens before each.
    checkpoints: dict[int, Sections] = field(default_factory=dict)
    problem: str | None = None  # Why the file is not understood past these sections.
    draft_state: memoryview | None = None  # The cache of the server's draft model, which `parse_draft` reads.
    draft_checkpoints: dict[int, memoryview] = field(default_factory=dict)

    @property
    def form(self) -> Form:
        recurrent = self.recurrent.form if self.recurrent else None
        return Form(self.version, tuple(section.form for section in self.attention), recurrent)


@dataclass(frozen=True)
class _Guess:
    """One possibility for what a file does not say of itself."""

    version: int
    extension: int  # How many more words each cell has.
    latent: bool


class _Cursor:
    """Reads a file from front to back, and raises `UnknownLayout` where it does not make sense."""

    def __init__(self, data: memoryview, at: int = 0) -> None:
        self.data, self.at = data, at

    @property
    def rest(self) -> memoryview:
        return self.data[self.at :]

    def skip(self, size: int) -> int:
        if size > len(self.data) - self.at:
            raise UnknownLayout("it ends early")
        self.at += size
        return self.at - size

    def numbers(self, form: str) -> tuple[int, ...]:
        return struct.unpack_from(form, self.data, self.skip(struct.calcsize(form)))

    def integers(self, count: int) -> Array:
        return np.frombuffer(self.data, "<i4", count, self.skip(4 * count)).astype(np.int64)

    def buffer(self) -> memoryview:
        (size,) = self.numbers("<Q")
        return self.data[self.skip(size) : self.at]

    def at_section(self) -> bool:
        return bool(self.rest) and self.rest[:4] not in (CHECKPOINTS, DRAFT)

    def part(self, cells: int, most_channels: int, transposed: bool = False) -> tuple[PartForm, Array]:
        number, *sizes = self.numbers("<iII" if transposed else "<iQ")
        if number not in TYPES:
            raise UnknownLayout(f"its cache has ggml's type {number}, which is unknown here")
        kind, form = TYPES[number], PartForm(number, sizes[0] * sizes[1] if transposed else sizes[0])
        whole = (sizes[0], kind.channels) == (kind.size, 1) if transposed else not form.size % kind.size
        if not whole or not 0 < form.channels <= most_channels:
            raise UnknownLayout("a layer has an impossible width")
        at, width = self.skip(cells * form.size), form.size // kind.dtype.itemsize
        if transposed:
            return form, array_at(self.data, at, kind.dtype, width, cells).T
        return form, array_at(self.data, at, kind.dtype, cells, width)

    def attention(self, guess: _Guess, tokens: int) -> Attention:
        (streams,) = self.numbers("<I")
        if not 0 < streams <= _MOST_STREAMS:
            raise UnknownLayout("it has an impossible number of streams")
        counts = (self.numbers("<I")[0] for _ in range(streams))
        if not (cells := next(filter(None, counts), 0)):
            raise Empty("it holds no cells")
        if cells > tokens:
            raise UnknownLayout("it has more cells than tokens")
        positions, sequences, *_ = self.integers((3 + guess.extension) * cells).reshape(cells, -1).T
        if (sequences != 1).any() or positions.min() < 0 or positions.max() >= tokens:
            raise UnknownLayout("its cells are not plain text of one sequence")
        transposed, layers = self.numbers("<II")
        if transposed > 1 or layers > limits.MAX_LAYERS:
            raise UnknownLayout("it has an impossible number of layers")
        rotations = self.numbers("<II") if guess.version >= CURRENT_VERSION else ()
        start, widest = self.at, limits.MAX_CHANNELS // 2
        keys = [self.part(cells, widest) for _ in range(layers)]
        values = [self.part(cells, widest, bool(transposed)) for _ in range(0 if guess.latent else layers)]
        rows = slice(start, self.at)
        if any(counts):
            raise UnknownLayout("its cells are not plain text of one sequence")
        key_forms, value_forms = (tuple(form for form, _ in parts) for parts in (keys, values))
        form = AttentionForm(key_forms, value_forms, bool(transposed), streams, guess.extension, rotations)
        return Attention(form, positions, [part for _, part in keys], [part for _, part in values], rows)

    def at_recurrent(self) -> bool:
        """Whether a recurrent section comes next. It has a zero where an attention section has a count of sequences."""
        return len(self.rest) >= 20 and struct.unpack_from("<I8xI", self.rest) == (1, 0)

    def recurrent(self) -> Recurrent:
        _, position, listed = self.numbers("<IiI")
        *zeros, layers = self.numbers("<III" if listed else "<II")
        forms, parts = list[PartForm](), list[Array]()
        while self.at_section() and len(parts) < limits.MAX_LAYERS:
            form, part = self.part(1, limits.MAX_STATE_ELEMENTS)
            forms.append(form)
            parts.append(part[0])
        if listed > 1 or any(zeros) or not parts or any(form.type.is_quantised for form in forms):
            raise UnknownLayout("its recurrent state is of an unknown kind")
        return Recurrent(RecurrentForm(tuple(forms), layers, bool(listed)), position, parts)

    def sections(self, into: Sections, guess: _Guess, tokens: int) -> None:
        while self.at_section():
            if into.recurrent or (len(into.attention) == 2 and not self.at_recurrent()):
                raise UnknownLayout("it has sections of an unknown kind")
            if self.at_recurrent():
                into.recurrent = self.recurrent()
            else:
                into.attention.append(self.attention(guess, tokens))

    def appendices(self, into: SlotFile, guess: _Guess) -> None:
        """The server can do without its checkpoints and its draft, so what is not understood here is passed over."""
        with contextlib.suppress(UnknownLayout):
            for _ in range(min(self.numbers("<I")[0], _MOST_CHECKPOINTS) if self.opens(CHECKPOINTS) else 0):
                (length, _, _), (state, draft, _) = self.numbers("<qii"), [self.buffer() for _ in range(3)]
                _Cursor(state, len(STATE_OPENING)).sections(sections := Sections(), guess, len(into.tokens))
                into.checkpoints[length], into.draft_checkpoints[length] = sections, draft
            if self.opens(DRAFT):
                into.draft_state = self.buffer() or None

    def opens(self, magic: bytes) -> bool:
        """Step over the opening of an appendix, if the first version of this one comes next."""
        if found := self.rest[:8] == magic + struct.pack("<I", 1):
            self.skip(8)
        return found


def _unpacked(words: Array) -> Array:
    """Return the tokens, which later servers wrap in a list that may also describe media."""
    if len(words) >= 3 and words[:2].tolist() == [-1, 1] and 0 <= words[2] <= len(words) - 3:
        return words[3 : 3 + int(words[2])]
    return words


def parse(data: memoryview) -> SlotFile:
    """Parse a slot file. Raises `UnknownLayout` unless its first section is understood."""
    cursor = _Cursor(data)
    magic, version, count = cursor.numbers("<4sII")
    if magic != MAGIC or version not in VERSIONS:  # type: ignore[comparison-overlap]
        raise UnknownLayout(f"it has version {version}, and kvdelta reads {VERSIONS[0]} to {VERSIONS[-1]}")
    if count > limits.MAX_TOKENS:
        raise UnknownLayout("it has too many tokens")
    return parse_state(data, _unpacked(cursor.integers(count)), cursor.at, [version])


def parse_draft(slot: SlotFile) -> SlotFile:
    """Parse the draft model's cache as a slot of its own, with as many of the tokens as it has cells for."""
    if slot.draft_state is None:
        raise UnknownLayout("it has no draft model's cache")
    padded = np.pad(slot.tokens, (0, _MOST_DRAFTED))
    draft = parse_state(slot.draft_state, padded, len(STATE_OPENING), [slot.version])
    draft.tokens = slot.tokens[: draft.length]
    for length, state in slot.draft_checkpoints.items() if draft.form.needs_checkpoints else ():
        with contextlib.suppress(UnknownLayout):
            draft.checkpoints[length] = parse_state(state, padded, len(STATE_OPENING), [slot.version])
    return draft


def parse_state(data: memoryview, tokens: Array, at: int, versions: list[int]) -> SlotFile:
    """Parse the sections that start at byte `at`, in whichever of the `versions` fits."""
    if not len(tokens):
        raise Empty("it holds no cells")
    if tokens.min() < 0:
        raise UnknownLayout("its cells are not plain text of one sequence")
    partial, errors = None, []
    for latent, version, extended in itertools.product((False, True), versions, (False, True)):
        guess = _Guess(version, extended * min(version, 3), latent)
        slot, cursor = SlotFile(version=version, tokens=tokens), _Cursor(data, at)
        try:
            if not cursor.at_section():
                raise UnknownLayout("it ends early")
            cursor.sections(slot, guess, len(tokens))
            cursor.appendices(slot, guess)
            return slot
        except UnknownLayout as error:
            errors.append(type(error)(*error.args))  # Its traceback would keep the file mapped, in a cycle.
            if slot.attention and not latent and not partial:
                partial, slot.problem = slot, str(error)
    if partial:
        return partial
    raise errors.pop(0)
