"""A TCP proxy on loopback. Freezing its process partitions the network: connections stay open,
and nothing passes.

python -m bench.faults.proxy PORT...    # prints "ready" and its own port for each
"""

import asyncio
import sys
from contextlib import suppress
from functools import partial

import uvloop


async def copy(reader, writer):
    with suppress(OSError):
        while data := await reader.read(65536):
            writer.write(data)
            await writer.drain()
    writer.close()


async def forward(port, client_reader, client_writer):
    try:
        server_reader, server_writer = await asyncio.open_connection("127.0.0.1", port)
    except OSError:
        client_writer.close()
    else:
        await asyncio.gather(copy(client_reader, server_writer), copy(server_reader, client_writer))


async def main(*ports):
    servers = [
        await asyncio.start_server(partial(forward, int(port)), "127.0.0.1", 0) for port in ports
    ]
    print("ready", *(server.sockets[0].getsockname()[1] for server in servers), flush=True)
    await asyncio.Event().wait()


if __name__ == "__main__":
    uvloop.run(main(*sys.argv[1:]))
