"""pool_server.py PORT

Reads uploads on an event loop, and has a pool of threads store each at `./BUCKET/KEY`.
"""

import asyncio
import os
import re
import sys
from pathlib import Path


def store(path: Path, body: bytes) -> None:
    path.parent.mkdir(exist_ok=True)
    with path.open("wb", buffering=0) as file:
        file.write(body)
        os.fsync(file)


async def serve(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    while line := await reader.readline():
        headers = await reader.readuntil(b"\r\n\r\n")
        body = await reader.readexactly(int(re.findall(rb"Content-Length: (\d+)", headers)[0]))
        await asyncio.to_thread(store, Path("." + line.split()[1].decode()), body)
        writer.write(b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n")


async def main() -> None:
    server = await asyncio.start_server(serve, "127.0.0.1", int(sys.argv[1]))
    print("ready", flush=True)
    await server.serve_forever()


asyncio.run(main())
