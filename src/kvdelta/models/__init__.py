"""Loading, describing and running transformers models, and reading the metadata of configs and GGUFs."""
