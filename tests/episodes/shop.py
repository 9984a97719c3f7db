"""An MCP server on the real SDK: `python shop.py` on standard streams, `python shop.py PORT FILE` over HTTP.

While FILE holds a status, a gateway before the server answers every request with it. While it holds "modern", the
gateway lets only the revision of 2026-07-28 through.
"""

import asyncio
import os
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import uvicorn
from mcp import MCPError, types
from mcp.server.lowlevel import Server
from mcp.server.stdio import stdio_server
from starlette.datastructures import Headers
from starlette.responses import JSONResponse, PlainTextResponse

# By its cursor, a page's tools and the next cursor.
PAGES = {None: (["add"], "second"), "second": (["variable", "die"], ""), "": (["show", "daemon"], None)}
CARTS = defaultdict(list)  # by session


async def list_tools(context, params):
    names, cursor = PAGES[params.cursor if params else None]
    tools = [
        types.Tool(name=name, description=f"The {name}.", input_schema={"type": "object"}) for name in names
    ]
    return types.ListToolsResult(tools=tools, next_cursor=cursor)


async def call_tool(context, params):
    arguments = params.arguments
    if params.name == "die":
        os._exit(1)
    if params.name == "show":
        blob = types.BlobResourceContents(uri="file:///a.pdf", mime_type="application/pdf", blob="AA==")
        link = types.ResourceLink(name="Report", uri="file:///report.txt")
        image = types.ImageContent(data="AA==", mime_type="image/png")
        return types.CallToolResult(content=[link, image, types.EmbeddedResource(resource=blob)])
    if params.name == "daemon":
        command = "setsid sleep 600 >/dev/null 2>&1 </dev/null & echo $!"
        text = subprocess.check_output(command, shell=True, text=True)
    elif params.name == "variable":
        text = os.environ.get(arguments["name"], "unset")
    elif "crash" in arguments:
        raise MCPError(-32000, "Internal tool error")
    elif "item" not in arguments:
        raise MCPError(types.INTERNAL_ERROR, "which item?")
    else:
        cart = CARTS[context.request and context.request.headers.get("mcp-session-id")]
        cart.append(arguments["item"])
        text = " ".join(cart)
    return types.CallToolResult(content=[types.TextContent(text=text)])


def behind_gateway(app, file):
    async def gateway(scope, receive, send):
        state = file.read_text() if scope["type"] == "http" else ""
        answer = app
        if state.isdigit():
            answer = PlainTextResponse("no", int(state))
        elif state == "modern" and Headers(scope=scope).get("mcp-protocol-version") != "2026-07-28":
            versions = {"supported": ["2026-07-28"], "requested": "2025-11-25"}
            error = {"code": -32022, "message": "Unsupported protocol version", "data": versions}
            answer = JSONResponse({"jsonrpc": "2.0", "id": None, "error": error}, 400)
        await answer(scope, receive, send)

    return gateway


async def serve_streams(server):
    async with stdio_server() as streams:
        await server.run(*streams, server.create_initialization_options())


if __name__ == "__main__":
    shop = Server("shop", on_list_tools=list_tools, on_call_tool=call_tool)
    if sys.argv[1:]:
        app = behind_gateway(shop.streamable_http_app(), Path(sys.argv[2]))
        uvicorn.run(app, host="127.0.0.1", port=int(sys.argv[1]), log_level="error")
    else:
        asyncio.run(serve_streams(shop))
