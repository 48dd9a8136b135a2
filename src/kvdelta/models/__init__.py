"""Loading, describing and running transformers checkpoints."""
