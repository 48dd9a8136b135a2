"""A KV connector for vLLM. Only `connector` and `metrics` import vLLM."""
