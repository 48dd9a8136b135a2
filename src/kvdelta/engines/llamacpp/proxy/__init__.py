"""`kvdelta serve`: a proxy in front of llama-server that keeps its slots in a store."""
