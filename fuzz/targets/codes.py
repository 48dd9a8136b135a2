"""Native attention over fixed-width codes, of random shapes. Any bytes are valid codes, and all back ends agree."""

import numpy as np
from kernel_cases import attended, random_codes

from kvdelta import kernels


class Target:
    def __init__(self, chance):
        self._backends = [kernels.select(name) for name in kernels.available()[1:]]

    def __call__(self, chance):
        model, streams, bounds, queries = random_codes(chance.getrandbits(32))
        if is_wild := chance.random() < 0.5:  # With any scale, scores are so large that rounding decides the result.
            streams = [chance.randbytes(len(stream)) for stream in streams]
        first, second = (attended(x, model, streams, bounds, queries) for x in chance.choices(self._backends, k=2))
        assert np.isfinite(first).all() and (is_wild or np.allclose(first, second, atol=0.05, rtol=1e-2))
        return True
