"""An agent that passes each task to a tool of an MCP server: python mcp_tool.py [PORT]"""

import asyncio
import sys
from contextlib import suppress
from pathlib import Path

from mcp import Client, StdioServerParameters

import routebook

SERVER = StdioServerParameters(
    command=sys.executable, args=[str(Path(__file__).with_name("mcp_server.py"))]
)


async def main(port=9022):
    async with Client(SERVER) as mcp:
        tools = {tool.name: tool for tool in (await mcp.list_tools()).tools}

        async def handbook(text):
            result = await mcp.call_tool("search_handbook", {"question": text})
            if result.is_error:
                raise routebook.RoutebookError("the handbook has no answer to that")
            return "\n".join(block.text for block in result.content if block.type == "text")

        # `async with` keeps the function in this event loop, where the MCP session lives.
        description = tools["search_handbook"].description
        async with routebook.AgentServer(
            handbook, description=description, port=int(port)
        ) as agent:
            print(f"{agent.name} is at {agent.url}", flush=True)
            await asyncio.Event().wait()


if __name__ == "__main__":
    with suppress(KeyboardInterrupt):
        asyncio.run(main(*sys.argv[1:]))
