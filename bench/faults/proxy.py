"""A TCP proxy on loopback. Freezing its process partitions the network: connections stay open,
and nothing passes.

python -m bench.faults.proxy PORT...    # prints "ready" and its own port for each
"""

import asyncio
import sys
from functools import partial

import uvloop


class Side(asyncio.Protocol):
    """One of the two connections of a client. What it receives, the other one sends."""

    def __init__(self, other=None):
        self.other = other

    def connection_made(self, transport):
        self.transport = transport
        if self.other:
            self.other.other = self

    def data_received(self, data):
        if not self.other.transport.is_closing():
            self.other.transport.write(data)

    def pause_writing(self):
        self.other.transport.pause_reading()

    def resume_writing(self):
        self.other.transport.resume_reading()

    def connection_lost(self, _):
        if self.other:
            self.other.transport.close()


class ClientSide(Side):
    def __init__(self, port):
        super().__init__()
        self._port, self._early = port, []

    def connection_made(self, transport):
        super().connection_made(transport)
        self._connecting = asyncio.create_task(self._connect())

    def data_received(self, data):
        if self._connecting.done():
            super().data_received(data)
        else:
            self._early.append(data)

    async def _connect(self):
        loop = asyncio.get_running_loop()
        try:
            server, _ = await loop.create_connection(partial(Side, self), "127.0.0.1", self._port)
        except OSError:
            return self.transport.abort()
        if self.transport.is_closing():
            return server.close()
        return server.writelines(self._early)


async def main(*ports):
    listen = asyncio.get_running_loop().create_server
    servers = [await listen(partial(ClientSide, int(port)), "127.0.0.1", 0) for port in ports]
    print("ready", *(server.sockets[0].getsockname()[1] for server in servers), flush=True)
    await asyncio.Event().wait()


if __name__ == "__main__":
    uvloop.run(main(*sys.argv[1:]))
