"""`kvdelta eval`: what each lossy rate costs a model, in right answers and in KL, beside what it saves.

`run` does the work through an `Engine`. Only `transformers`, which is one of those, imports torch.
"""
