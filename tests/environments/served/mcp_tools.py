"""A real MCP server, on standard input and output or at a port: python mcp_tools.py [PORT]"""

import io
import os
import sys
import time
from pathlib import Path

import anyio
import uvicorn
from mcp.server.mcpserver import Image, MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from starlette.responses import Response

server = MCPServer("tools", log_level="CRITICAL")


@server.tool()
def price(item: str) -> str:
    """What an item costs."""
    if item != "pear":
        raise ToolError(f"we have no {item}")
    return os.environ.get("PEAR_PRICE", "6")


@server.tool()
def photo() -> list:
    """A picture."""
    import PIL.Image

    PIL.Image.new("RGB", (32, 32), "red").save(file := io.BytesIO(), "PNG")
    return ["Here:", Image(data=file.getvalue(), format="png")]


@server.tool()
async def misbehave(how: str) -> str:
    """Go wrong."""
    if how == "exit":
        print("out of pears", file=sys.stderr, flush=True)
        os._exit(3)
    if how == "block":
        Path("blocked").touch()
        time.sleep(600)
    await anyio.sleep(600)


async def guarded(scope, receive, send):
    is_allowed = scope["type"] != "http" or (b"x-shop", b"open-sesame-42") in scope["headers"]
    await (app if is_allowed else Response(status_code=401))(scope, receive, send)


if Path("closed").exists():
    sys.exit("The shop is closed.")
with Path("pids").open("a") as pids:
    print(os.getpid(), file=pids)
if len(sys.argv) > 1:
    app = server.streamable_http_app()
    uvicorn.run(guarded, host="127.0.0.1", port=int(sys.argv[1]), log_level="critical")
else:
    server.run()
