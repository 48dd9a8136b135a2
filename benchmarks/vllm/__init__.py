"""The connector, measured in real vLLM processes."""
