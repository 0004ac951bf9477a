"""Odd ids and queries at the console and the A2A gateway."""

import json
from urllib.parse import quote

from tests.services.web.gateway.calling import http_service, message
from tests.support.rig import REFUND

WORDS = ["\x00", "a\r\nb", "..", "*", "%", "x" * 201, "\ud800", "9" * 30, "-1", "0001-01-01"]
PAGES = ["/task?id={}&replay", "/?id={0}&before={0}", "/traffic?since={}", "/?until={}"]


async def test_no_request_meets_an_internal_error(running):
    async with http_service(running.settings.url, running.names.namespace) as web:
        for word in WORDS:
            for method, params in [
                ("SendMessage", {"message": message(REFUND, messageId=word)}),
                ("SendMessage", {"message": message(REFUND, contextId=word)}),
                ("SendMessage", {"message": message(REFUND, taskId=word)}),
                ("SendMessage", {"message": message(word)}),
                ("GetTask", {"id": word}),
                ("CancelTask", {"id": word}),
                ("ListTasks", {"contextId": word, "pageToken": word}),
                ("tasks/get", {"id": word}),
            ]:
                body = json.dumps({"jsonrpc": "2.0", "id": 1, "method": method, "params": params})
                headers = {"Content-Type": "application/json"}
                headers |= {} if "/" in method else {"A2A-Version": "1.0"}
                reply = await web.post("/", content=body, headers=headers)
                assert reply.status_code < 500, (method, params)
                assert reply.json().get("error", {}).get("code") != -32603, (method, params)
            escaped = quote(word, safe="", errors="surrogatepass")
            for path in PAGES:
                reply = await web.get(path.format(escaped))
                assert reply.status_code < 500, path.format(escaped)
    await running.still_works()
