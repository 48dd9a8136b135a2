"""Support for llama.cpp: compressing its slot files, and moving a running server's slots to and from a store."""
