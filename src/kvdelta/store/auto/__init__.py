"""The rung `auto`, which fits profiles on a store's own chunks and codes with the rung that serves it best."""
