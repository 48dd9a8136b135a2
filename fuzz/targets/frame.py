"""The frame parser. What it accepts must survive being written and read again."""

from fuzz import frames, seeds
from kvdelta.format import frame


class Target:
    def __init__(self, chance):
        self._seeds = [seed.parts for seed in seeds.sound_frames()]
        self._mutate = frames.Mutator(self._seeds)

    def __call__(self, chance):
        blob = self._mutate(chance, chance.choice(self._seeds))
        parsed = frame.Frame(blob)
        chunks, contents = parsed.chunks(), parsed.header.contents
        assert (parsed.bounds[0], parsed.bounds[-1]) == (contents.start, contents.stop)
        state = parsed.state() if contents.holds_state else None
        if chance.random() < 0.1:
            again = frame.Frame(b"".join(frame.write(parsed.header, parsed.tokens, chunks, state)))
            assert (again.header, again.tokens.tolist(), again.chunks()) == (
                parsed.header,
                parsed.tokens.tolist(),
                chunks,
            )
        return True
