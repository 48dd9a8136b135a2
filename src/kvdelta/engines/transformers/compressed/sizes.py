"""How many of a compressed cache's rows stay plain. `kvdelta plan` reads these too, so this module needs no torch."""

RECENT = 32  # At least this many of the last tokens stay uncompressed.
SEALED_AT_ONCE = 128
WINDOW = 256  # How many older rows of each head a draft sees.
