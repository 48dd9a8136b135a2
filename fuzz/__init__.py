"""A seeded mutation fuzzer for everything that kvdelta parses. docs/development.md gives the method."""
