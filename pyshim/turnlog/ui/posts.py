"""What a client has posted, in either protocol, and the writes that carry it out.

A body is untrusted, so none of its objects is stored. A message is built from its checked strings.
"""

from base64 import b64encode
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field
from operator import methodcaller
from typing import Any, Literal, NamedTuple

from turnlog import AsyncStore, InvalidInput, NotFound, Receipt, TooLarge, WrongState
from turnlog.ui.conversation import Conversation, File, Text, View

MAX_QUESTIONS = 20
"""How many new messages one request may add. Each costs a model's answer."""

IfBusy = Literal["queue", "reject", "interrupt", "steer"]
_Write = Callable[[AsyncStore], Awaitable[Receipt]]


class Decision(NamedTuple):
    """The last three arguments of `decide`."""

    call: str
    approved: bool
    reason: str | None


class Result(NamedTuple):
    """The last three arguments of `answer`."""

    call: str
    output: Any
    is_error: bool


class Question(NamedTuple):
    """A user's message. Its id names its turn, or any other version of that turn."""

    id: str
    text: str
    files: Sequence[File]


@dataclass(slots=True)
class Post:
    """The news in a body. A client sends its whole history, so much of it may be stored already."""

    questions: list[Question]
    """The user's messages after the last reply."""
    decisions: list[Decision] = field(default_factory=list)
    results: list[Result] = field(default_factory=list)
    wants: Literal["send", "edit", "regenerate", "retry", "follow"] = "send"
    """What to do if the last question is stored already."""
    reply_to: str | None = None
    """The turn whose reply is to be regenerated, if the client says."""
    key: str | None = None
    """What a repeat of this request has too, and no other request."""


def string(holder: object, key: str, default: str | None = None) -> str:
    """A string in an object of the body."""
    value = holder.get(key) if isinstance(holder, Mapping) else None
    if not isinstance(value := default if value is None else value, str):
        raise InvalidInput(f'the request needs a string as "{key}"')
    return value


def objects(holder: object, key: str) -> list[Mapping[str, Any]]:
    """A list of objects in an object of the body."""
    value = holder.get(key) if isinstance(holder, Mapping) else None
    if not isinstance(value, list) or not all(isinstance(item, Mapping) for item in value):
        raise InvalidInput(f'the request needs a list of objects as "{key}"')
    return value


def content(
    parts: list[Mapping[str, Any]],
    file_kinds: Sequence[str],
    read_file: Callable[[Mapping[str, Any]], File],
) -> tuple[str, list[File]]:
    """The text and the files of a message."""
    texts, files = [], []
    for part in parts:
        if (kind := string(part, "type")) == "text":
            texts.append(string(part, "text"))
        elif kind in file_kinds:
            files.append(read_file(part))
        else:
            raise InvalidInput(f'a message can hold text and files, but no "{kind[:40]}" part')
    return "\n\n".join(texts), files


def after_last_reply(
    messages: Sequence[Mapping[str, Any]], roles: Sequence[str]
) -> Sequence[Mapping[str, Any]]:
    """The messages that the client may have added, which must have one of these roles."""
    start = len(messages)
    while start and (role := string(messages[start - 1], "role")) != "assistant":
        if role not in roles:
            raise InvalidInput(f'a client cannot add a message with the role "{role[:40]}"')
        start -= 1
    return messages[start:]


@dataclass(slots=True)
class Writer:
    """Carries a post out: it reads what it must, and then makes all its writes or none."""

    store: AsyncStore
    task_id: str
    view: View
    if_busy: IfBusy | None
    meta: Any
    links: Sequence[str]
    turn: str | Receipt | None = None
    """Afterwards, the turn that answers the last question, or the receipt that opened it."""

    def __post_init__(self) -> None:
        if isinstance(self.links, str):
            raise TypeError("links takes a list of prefixes, not one str")

    async def carry_out(self, post: Post) -> None:
        """Make the writes."""
        settling, asking = await self._settle_calls(post), await self._ask(post)
        writes = settling + asking
        # One statement is atomic by itself.
        async with self.store.transaction() if writes[1:] else nullcontext(self.store) as store:
            receipts = [await write(store) for write in writes]
        if asking:
            self.turn = receipts[-1]

    async def _settle_calls(self, post: Post) -> list[_Write]:
        if not (post.decisions or post.results):
            return []
        calls = {call.call: call for call in await self.store.tool_calls(self.task_id)}
        settled: Sequence[Decision | Result] = [*post.results, *post.decisions]
        writes = []
        for news in {(type(news), news.call): news for news in settled}.values():
            if not (call := calls.get(news.call)):
                raise NotFound(f'the conversation has no call "{news.call[:60]}"')
            if isinstance(news, Decision):
                if news.approved or call.state != "withdrawn":  # or it is as good as denied
                    writes.append(self._write("decide", *news))
            elif call.state == "open":  # or the client only repeats how the call has ended
                if not self.view.is_for_browser(call):
                    raise InvalidInput(f"the call to {call.name} was not handed to the browser")
                writes.append(self._write("answer", *news))
        return writes

    async def _ask(self, post: Post) -> list[_Write]:
        unsent: list[Question] = []
        shown = None
        for question in reversed(post.questions):
            # Submitting is safe to repeat, so the commonest request reads nothing.
            is_sent_anyway = post.wants == "send" and not unsent
            if not is_sent_anyway and (shown := await self._shown_version(question.id)):
                break
            unsent.insert(0, question)
            if len(unsent) > MAX_QUESTIONS:
                raise TooLarge(f"a request may add at most {MAX_QUESTIONS} messages")
        if unsent:
            return await self._submit(unsent, post.key)
        if post.wants == "retry":
            return [self._write("retry")]
        return await self._ask_again(post, shown) if post.wants in ("edit", "regenerate") else []

    async def _shown_version(self, turn_id: str) -> str | None:
        """The version of a turn that is shown, or None if there is no such turn."""
        try:
            versions = await self.store.versions(self.task_id, turn_id)
        except NotFound:
            return None
        for version in versions:
            if version.current:
                return version.turn_id
        raise WrongState(f"no version of turn {turn_id} is part of the conversation any more")

    async def _ask_again(self, post: Post, turn_id: str | None) -> list[_Write]:
        """Edit, regenerate or retry. A repeat finds its work done or under way."""
        conversation = await Conversation.load(self.store, self.task_id, self.view)
        last, named = conversation.last(), conversation.exchange(post.reply_to or "")
        exchange = named or (conversation.exchange(turn_id) if turn_id else last)
        if exchange is None:
            raise NotFound("the conversation has nothing to regenerate")
        self.turn, asked = exchange.turn_id, exchange.question
        if asked and post.key and await self._was_asked_by(post.key, asked):
            return []
        if exchange.turn_id == turn_id and not await self._is_same(post.questions[-1], asked):
            edited = await self._message(post.questions[-1])
            return [self._write("regenerate", turn_id, **edited, event_id=post.key)]
        if exchange.has_stopped and exchange is last:
            return [self._write("retry")]
        is_repeat = post.wants == "edit" or (post.reply_to and not named)
        if is_repeat or not conversation.is_at_rest(exchange):
            return []
        if exchange.turn_id != turn_id:
            raise WrongState("only a reply to a user's message can be regenerated")
        return [self._write("regenerate", turn_id, event_id=post.key, meta=self.meta)]

    async def _was_asked_by(self, key: str, asked: Text) -> bool:
        (event,) = await self.store.events(self.task_id, asked.seq - 1, max_rows=1)
        return event.event_id == key

    async def _is_same(self, question: Question, asked: Text | None) -> bool:
        if not asked or (question.text, len(question.files)) != (asked.text, len(asked.files)):
            return False
        for sent, stored in zip(question.files, asked.files, strict=True):
            if sent.url != stored.url:  # the labels may differ, since turnlog corrects them
                one, other = [(await self._inline(f.url)).split(",")[-1] for f in (sent, stored)]
                if one != other:
                    return False
        return True

    async def _inline(self, url: str) -> str:
        """A file of this conversation, which the client knows only by address, as a data URL."""
        if not url.startswith(self.view.files):
            return url
        file = await self.store.attachment(self.task_id, url.removeprefix(self.view.files))
        return f"data:{file.media_type};base64,{b64encode(file.content).decode()}"

    async def _block(self, file: File) -> dict[str, Any]:
        url = await self._inline(file.url)
        if url.startswith("data:"):  # an image too, because only this block keeps a name
            named = {"filename": file.name} if file.name else {}
            return {"type": "file", "file": {"file_data": url, **named}}
        # The model's host would fetch it, from its own network and with the service's rights.
        if file.media_type.startswith("image/") and url.startswith(tuple(self.links)):
            return {"type": "image_url", "image_url": {"url": url}}
        raise InvalidInput("a file must be a data: URL, or an image's link that the service allows")

    async def _message(self, question: Question) -> dict[str, Any]:
        """The arguments that store a question."""
        blocks = [await self._block(file) for file in question.files]
        if not (blocks or question.text.strip()):
            raise InvalidInput("a message needs some text or a file")
        if blocks and question.text:
            blocks.append({"type": "text", "text": question.text})
        message = {"role": "user", "content": blocks or question.text}
        return {"message": message, "format": "openai_chat", "meta": self.meta}

    async def _submit(self, questions: list[Question], key: str | None) -> list[_Write]:
        """A client posts a refused message again before each later one, and there it is skipped."""
        *earlier, last = questions
        sent = []
        for question in earlier:
            with suppress(InvalidInput, NotFound):
                sent.append(await self._message(question) | {"turn_id": question.id})
        sent.append(await self._message(last) | {"turn_id": last.id, "event_id": key})
        # The first makes the task busy, which is no reason to reject the others.
        busy = [self.if_busy] + [None if self.if_busy == "reject" else self.if_busy] * len(earlier)
        return [self._write("submit", **s, if_busy=b) for s, b in zip(sent, busy, strict=False)]

    def _write(self, method: str, *arguments: Any, **keywords: Any) -> _Write:
        return methodcaller(method, self.task_id, *arguments, **keywords)
