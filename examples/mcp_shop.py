"""An MCP server with one tool, on standard input and output."""

from mcp.server.mcpserver import MCPServer
from mcp.server.mcpserver.exceptions import ToolError

PRICES = {"apple": 0.4, "pear": 0.6}
server = MCPServer("shop")


@server.tool()
def price(item: str, count: int = 1) -> float:
    """Look up what some items cost."""
    if item not in PRICES:
        raise ToolError(f"We sell only {' and '.join(PRICES)}.")
    return PRICES[item] * count


if __name__ == "__main__":
    server.run()
