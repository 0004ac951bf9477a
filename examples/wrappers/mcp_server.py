"""A small MCP server for mcp_tool.py to wrap. It knows nothing of Routebook."""

from mcp.server import MCPServer

RULES = {
    "holiday": "Everyone has 28 days of holiday a year.",
    "expenses": "Send receipts for expenses within 30 days.",
}

server = MCPServer("handbook")


@server.tool()
def search_handbook(question: str) -> str:
    """Answers questions about the staff handbook: holiday, expenses and working hours."""
    for topic, rule in RULES.items():
        if topic in question.lower():
            return rule
    raise LookupError("no such topic")


if __name__ == "__main__":
    server.run()
