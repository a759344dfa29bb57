"""The web side of a chat. It holds no state, so run as many as you like."""

import argparse
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Annotated
from uuid import uuid4

import uvicorn
from fastapi import Body, FastAPI, Request
from fastapi.middleware.trustedhost import TrustedHostMiddleware
from fastapi.responses import FileResponse, JSONResponse, StreamingResponse

import turnlog
from turnlog.local import private_dsn
from turnlog.ui import ag_ui, http_status

store = turnlog.AsyncStore(os.environ.get("TURNLOG_DSN") or private_dsn())


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    async with store:
        await store.tasks(max_rows=1)  # no server or no schema: say so now
        yield


app = FastAPI(lifespan=lifespan)
app.add_middleware(TrustedHostMiddleware, allowed_hosts=["127.0.0.1", "localhost"])

Field = Annotated[str, Body()]


@app.exception_handler(turnlog.TurnlogError)
async def refused(request: Request, error: turnlog.TurnlogError) -> JSONResponse:
    return JSONResponse({"detail": str(error)}, http_status(error))


@app.post("/chats/{chat}/turns", status_code=202)
async def send(chat: str, turn_id: Field, text: Field) -> turnlog.Receipt:
    """The client chooses `turn_id`, so a retry adds nothing. A busy agent is steered."""
    return await store.submit(chat, {"role": "user", "content": text}, turn_id, if_busy="steer")


@app.post("/chats/{chat}/turns/{old}/regenerate", status_code=202)
async def regenerate(chat: str, old: str, turn_id: Field, text: Field) -> turnlog.Receipt:
    return await store.regenerate(chat, old, {"role": "user", "content": text}, new_turn_id=turn_id)


@app.post("/chats/{chat}/decisions")
async def decide(chat: str, call: Field, approved: Annotated[bool, Body()]) -> turnlog.Receipt:
    return await store.decide(chat, call, approved)


@app.post("/chats/{chat}/stop")
async def stop(chat: str) -> None:
    for turn in reversed(await store.queue(chat)):  # last first, or a worker would take the next
        with suppress(turnlog.TurnEnded):
            await store.cancel(chat, turn.turn_id)


@app.get("/chats/{chat}/events")
async def events(chat: str) -> StreamingResponse:
    """The conversation so far, and then what happens until the agent is at rest."""
    return StreamingResponse(ag_ui.stream(store, chat, run_id=uuid4().hex), headers=ag_ui.HEADERS)


@app.get("/")
async def page() -> FileResponse:
    return FileResponse(Path(__file__).with_name("index.html"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, default=8000)
    uvicorn.run(app, host="127.0.0.1", port=parser.parse_args().port, timeout_graceful_shutdown=1)
