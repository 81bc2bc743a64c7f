"""A web app with an agent behind POST /chat. As a script, it serves the socket that it inherits."""

import socket
import sys

import openai
import uvicorn
from starlette.applications import Starlette
from starlette.responses import PlainTextResponse
from starlette.routing import Route


def create_app(model_url):
    async def chat(request):
        async with openai.AsyncOpenAI(base_url=f"{model_url}/v1", api_key="dummy", max_retries=0) as client:
            messages = [{"role": "user", "content": "hello"}]
            reply = await client.chat.completions.create(model="scripted", messages=messages)
        return PlainTextResponse(reply.choices[0].message.content)

    async def stock(request):
        return PlainTextResponse("3")

    return Starlette(routes=[Route("/chat", chat, methods=["POST"]), Route("/stock", stock)])


def create_server(model_url, *, names_itself=True):
    config = uvicorn.Config(create_app(model_url), log_config=None, server_header=names_itself, ws="none")
    return uvicorn.Server(config)


if __name__ == "__main__":
    server = create_server(sys.argv[1], names_itself=sys.argv[3] == "True")
    server.run([socket.socket(fileno=int(sys.argv[2]))])
