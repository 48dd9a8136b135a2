"""Converting a parsed llama.cpp slot to a `KVCache`, with its keys in the channel order that transformers uses."""

from collections.abc import Callable

from kvdelta.cache import KVCache, Shape, memory
from kvdelta.codec import Codec, encoder_of
from kvdelta.codec.decoder import Allocator
from kvdelta.engines.llamacpp.slots import Slot
from kvdelta.format.contents import Contents, Layer
from kvdelta.format.frame import Chunk
from kvdelta.kernels.elements import FORMAT_OF

_PROBED_TOKENS = 128


def to_cache(
    slot: Slot,
    shapes: tuple[Shape, ...],
    interleaved: bool,
    allocate: Allocator = memory.allocate,
    count: int | None = None,
    copied: Callable[[], None] = lambda: None,
) -> KVCache:
    tokens = slot.tokens[:count]
    kv = allocate(
        Contents(0, len(tokens), FORMAT_OF[slot.keys[0].dtype].name, tuple(map(Layer, shapes)), "exact"), tokens
    )
    for layer in range(len(shapes)):
        slot.copy_layer(layer, kv, interleaved)
        copied()
    return kv


def is_interleaved(codec: Codec, slot: Slot, shapes: tuple[Shape, ...]) -> bool:
    """Whether the slot's keys have their RoPE pairs in neighbouring channels.

    llama.cpp reorders some models' keys so, and the file does not say which. The first tokens are coded in both orders,
    and the order that the codec predicts better wins.
    """
    if not codec.profile or codec.prediction.replays or any(shape.key_dim % 2 for shape in shapes):
        return False

    def misfit(interleaved: bool) -> float:
        kv = to_cache(slot, shapes, interleaved, count=_PROBED_TOKENS)
        coding = encoder_of(codec).loader.coding(codec.prediction, kv)
        chunk = Chunk(0, len(kv), qp=coding.quantiser.qp_for(codec.bits or 0) if coding.quantiser else 0)
        if not coding.quantiser or coding.quantiser.fitted:
            return next(coding.encode([chunk])).size
        span = coding.encoding([chunk])  # TurboQuant's size is fixed, so compare its errors instead.
        list(coding.layers(span))
        return sum(float((a.float() - b.float()).abs().sum()) for a, b in zip(span.cache.keys, kv.keys, strict=True))

    return misfit(True) < misfit(False)
