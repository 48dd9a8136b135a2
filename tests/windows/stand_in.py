"""A Windows process that stands in for llama-server, by passing its connections on to a real one outside Wine.

Like a server that has just started, it has its model mapped and its slot empty. The real one handles the files.
"""

import argparse
import asyncio
import contextlib
import mmap
import sys
import urllib.request
from pathlib import Path


async def carry(reader, writer):
    with contextlib.closing(writer), contextlib.suppress(OSError):
        while data := await reader.read(1 << 16):
            writer.write(data)
            await writer.drain()


async def relay(port, real_port):
    async def connect(reader, writer):
        their_reader, their_writer = await asyncio.open_connection("127.0.0.1", real_port)
        await asyncio.gather(carry(reader, their_writer), carry(their_reader, writer))

    await (await asyncio.start_server(connect, "127.0.0.1", port)).serve_forever()


def main():
    parser = argparse.ArgumentParser(allow_abbrev=False)
    parser.add_argument("-m", type=Path)
    parser.add_argument("--port", type=int)
    parser.add_argument("--real-port", type=int)
    given, _ = parser.parse_known_args()
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    direct.open(f"http://127.0.0.1:{given.real_port}/slots/0?action=erase", b"{}").close()
    with given.m.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ):
        print("The stand-in has loaded its model.", file=sys.stderr, flush=True)
        asyncio.run(relay(given.port, given.real_port))


if __name__ == "__main__":
    main()
