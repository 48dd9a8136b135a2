"""A KV connector for vLLM. Only `connector` imports vLLM."""
