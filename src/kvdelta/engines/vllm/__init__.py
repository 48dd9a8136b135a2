"""A KV connector for vLLM. Start with `connector`. Only that module and `metrics` import vLLM."""
