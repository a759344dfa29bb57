"""The web side of a chat. It holds no state, so run as many as you like."""

import argparse
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Annotated

import uvicorn
from fastapi import FastAPI, Header, Request
from fastapi.middleware.trustedhost import TrustedHostMiddleware
from fastapi.responses import FileResponse, JSONResponse
from fastapi.sse import EventSourceResponse, ServerSentEvent
from pydantic import BaseModel

import turnlog
from turnlog.local import private_dsn

store = turnlog.AsyncStore(os.environ.get("TURNLOG_DSN") or private_dsn())


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    async with store:
        await store.tasks(max_rows=1)  # no server or no schema: say so now
        yield


app = FastAPI(lifespan=lifespan)
app.add_middleware(TrustedHostMiddleware, allowed_hosts=["127.0.0.1", "localhost"])

STATUS = {
    turnlog.InvalidInput: 422,
    turnlog.TooLarge: 413,
    turnlog.NotFound: 404,
    turnlog.KeyConflict: 409,
    turnlog.TurnEnded: 409,
    turnlog.TaskErased: 410,
    turnlog.Unavailable: 503,
}


@app.exception_handler(turnlog.TurnlogError)
async def refused(request: Request, error: turnlog.TurnlogError) -> JSONResponse:
    return JSONResponse({"detail": str(error)}, STATUS.get(type(error), 500))


class Turn(BaseModel):
    turn_id: str  # chosen by the client, and the same on every retry
    text: str

    def message(self) -> dict[str, str]:
        return {"role": "user", "content": self.text}


@app.post("/chats/{chat}/turns", status_code=202)
async def send(chat: str, turn: Turn) -> turnlog.Receipt:
    return await store.submit(chat, turn.message(), turn.turn_id)


@app.post("/chats/{chat}/turns/{turn_id}/stop")
async def stop(chat: str, turn_id: str) -> turnlog.Receipt:
    return await store.cancel(chat, turn_id)


@app.post("/chats/{chat}/turns/{turn_id}/regenerate", status_code=202)
async def regenerate(chat: str, turn_id: str, turn: Turn) -> turnlog.Receipt:
    """Replace this turn and those after it. With other text, that is an edit."""
    async with store.transaction() as together:  # both events or neither
        rewound = await together.rewind(chat, turn_id)
        receipt = await together.submit(chat, turn.message(), turn.turn_id)
        if receipt.seq < rewound.seq:
            raise turnlog.KeyConflict("the new turn needs a turn_id of its own")
        return receipt


@app.get("/chats/{chat}/events", response_class=EventSourceResponse)
async def events(
    chat: str, last_event_id: Annotated[int, Header(ge=0, lt=2**63)] = 0
) -> AsyncIterator[ServerSentEvent]:
    """Each event is one line of JSON, so no message can forge a field or another event."""
    async for changes in store.follow(chat, last_event_id):
        data = {"redraw": changes.redraw, "remove": changes.remove}
        yield ServerSentEvent(id=str(changes.cursor), data=data)


@app.get("/")
async def page() -> FileResponse:
    return FileResponse(Path(__file__).with_name("index.html"))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--port", type=int, default=8000)
    # Event streams never end by themselves, and their clients reconnect.
    uvicorn.run(app, host="127.0.0.1", port=parser.parse_args().port, timeout_graceful_shutdown=1)
