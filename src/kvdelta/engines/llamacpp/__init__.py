"""llama.cpp: its slot files, and its server."""
