"""The web side of a chat. It holds no state, so run as many as you like."""

import argparse
import logging
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Annotated
from urllib.parse import quote

import uvicorn
from fastapi import Body, FastAPI, Request
from fastapi.middleware.trustedhost import TrustedHostMiddleware
from fastapi.responses import PlainTextResponse, Response, StreamingResponse
from fastapi.staticfiles import StaticFiles

import turnlog
from turnlog.local import private_dsn
from turnlog.ui import FILE_HEADERS, ag_ui, http_error

store = turnlog.AsyncStore(os.environ.get("TURNLOG_DSN") or private_dsn())


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    async with store:
        await store.tasks(max_rows=1)  # no server or no schema: say so now
        yield


app = FastAPI(lifespan=lifespan)
app.add_middleware(TrustedHostMiddleware, allowed_hosts=["127.0.0.1", "localhost"])


@app.exception_handler(turnlog.TurnlogError)
async def refused(request: Request, error: turnlog.TurnlogError) -> Response:
    logging.warning("%r", error)
    return PlainTextResponse(*http_error(error))


@app.post("/chats/{chat}")
async def run(chat: str, body: dict) -> Response:
    """Whatever the user does, and then the conversation until the agent is at rest."""
    events = await ag_ui.respond(
        store, body, task_id=chat, if_busy="steer", files=f"/chats/{quote(chat)}/files/"
    )
    return StreamingResponse(events, headers=ag_ui.HEADERS)


@app.post("/chats/{chat}/stop")
async def stop(chat: str) -> None:
    await store.stop(chat)


@app.get("/chats/{chat}/versions")
async def versions(chat: str, turn: str) -> list[turnlog.Version]:
    return await store.versions(chat, turn)


@app.post("/chats/{chat}/switch")
async def switch(chat: str, turn: Annotated[str, Body(embed=True)]) -> None:
    await store.switch(chat, turn)


@app.get("/chats/{chat}/files/{handle}")
async def file(chat: str, handle: str) -> Response:
    found = await store.attachment(chat, handle)
    return Response(found.content, headers=FILE_HEADERS, media_type=found.media_type)


app.mount("/", StaticFiles(directory=Path(__file__).with_name("static"), html=True))

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, default=8000)
    uvicorn.run(app, host="127.0.0.1", port=parser.parse_args().port, timeout_graceful_shutdown=1)
