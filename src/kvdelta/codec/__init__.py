"""From caches to frames and back: `Codec`, its encoder and its decoder, and the loop that those share."""

from kvdelta.codec.front import Codec, codec_for, decoder_of, encoder_of, with_profile, with_quantiser

__all__ = ["Codec", "codec_for", "decoder_of", "encoder_of", "with_profile", "with_quantiser"]
