"""The rungs: each guesses a cache's elements for the coder. `registry` lists them, and `kvdelta.fitting` fits them."""
