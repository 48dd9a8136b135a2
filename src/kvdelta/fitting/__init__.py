"""Tools for fitting profiles. Any arithmetic is allowed here, because the results are stored."""
