"""An A2A 0.3 agent that costs next to nothing, so that a run measures its caller.

It prints its URL. Under `/after/SECONDS` it waits that long before it answers.
"""

import asyncio
import re
import resource

import msgspec
import uvloop

HEAD = re.compile(rb"(?is)\w+ (?:/after/([\d.]+))?.*?(?:content-length: *(\d+).*?)?\r\n\r\n")
REPLY = b"HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n%b"
ARTIFACT = {"artifactId": "answer", "parts": [{"kind": "text", "text": "It is done. " * 16}]}


def reply_to(body):
    call = msgspec.json.decode(body)
    message = call["params"]["message"]
    task = {
        "kind": "task",
        "id": message["messageId"],
        "contextId": message.get("contextId", message["messageId"]),
        "status": {"state": "completed"},
        "artifacts": [ARTIFACT],
    }
    data = msgspec.json.encode({"jsonrpc": "2.0", "id": call["id"], "result": task})
    return REPLY % (len(data), data)


class Connection(asyncio.Protocol):
    def connection_made(self, transport):
        self.transport, self.received = transport, bytearray()

    def data_received(self, data):
        self.received += data
        head = HEAD.match(self.received)
        if not head or len(self.received) < head.end() + int(head[2] or 0):
            return
        body, self.received = self.received[head.end() :], bytearray()
        if not body:
            self.transport.write(b"HTTP/1.1 404 Not Found\r\nContent-Length: 0\r\n\r\n")
        elif head[1]:
            asyncio.get_running_loop().call_later(float(head[1]), self.answer, body)
        else:
            self.answer(body)

    def answer(self, body):
        if not self.transport.is_closing():
            self.transport.write(reply_to(body))


async def serve():
    server = await asyncio.get_running_loop().create_server(
        Connection, "127.0.0.1", 0, backlog=1024
    )
    print(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}", flush=True)
    await server.serve_forever()


if __name__ == "__main__":
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most_files, 24_000), most_files))
    uvloop.run(serve())
