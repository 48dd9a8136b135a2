"""What the `kvdelta store` commands do to a whole store: reports, checks, copies and clearing."""
