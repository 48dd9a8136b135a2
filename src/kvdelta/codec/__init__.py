"""Compressing caches to frames and restoring them: `Codec`, its encoder and decoder, and the loop they share."""

from kvdelta.codec.front import Codec, codec_for, decoder_of, encoder_of, with_profile

__all__ = ["Codec", "codec_for", "decoder_of", "encoder_of", "with_profile"]
