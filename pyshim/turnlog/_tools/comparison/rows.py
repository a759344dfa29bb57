"""Lines up messages and calls with the pieces of a context, and says why they differ."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from itertools import groupby

from turnlog import Context, Explanation, Format, Message, Store, ToolCall
from turnlog._tools.comparison.finder import Finder
from turnlog._tools.comparison.pieces import Piece, pieces_of

_BEFORE_THE_CUT = ("window", "summarised", "max_tokens")
_STEP_KINDS = ("call", "result", "reasoning")
_SUMMARY = "Summary of the earlier conversation:"
_STAND_INS = {
    "No result was recorded for this tool call.": "no_result",
    "[This result was left out to save space.]": "result_left_out",
}
# `explain` accounts for the messages. These are for all else.
_EXPLANATIONS = {
    "instructions": "Only the model gets instructions.",
    "tools": "Only the model gets the tools' definitions.",
    "summary": "It stands for the messages that are summarised.",
    "model_only": "No message shows this: it is for the model alone, a file's text, or now hidden.",
    "block": "Only the model gets this block, which is not text.",
    "unlisted_call": "It is not among the tool calls: the provider ran it, or it is now hidden.",
    "reworded": "The request has it in other words, or the format cannot carry it.",
    "no_result": "The model is told that the outcome is unknown.",
    "result_left_out": "Its result gave way to fit max_tokens.",
    "later": "It was made after this point.",
    "reply": "The model made this from the request above.",
    "call_left_out": "The call is outside this context, or the format cannot carry it.",
}


@dataclass(frozen=True, slots=True)
class View:
    """Which context: `context`'s arguments, or else `seen_by`, a reply's `seq`."""

    format: Format | None = None
    last_turns: int | None = None
    max_bytes: int | None = None
    step: int | None = None
    max_tokens: int | None = None
    at_seq: int | None = None
    seen_by: int | None = None

    def context(self, store: Store, task_id: str) -> Context:
        arguments = asdict(self)
        if (seq := arguments.pop("seen_by")) is not None:
            return store.seen(task_id, seq)
        return store.context(task_id, **arguments)


@dataclass(slots=True)
class Row:
    """A message or a call on the user's side and pieces on the model's, or a run of tool steps."""

    message: Message | None = None
    call: ToolCall | None = None
    pieces: list[Piece] = field(default_factory=list)
    steps: list["Row"] = field(default_factory=list)
    reason: str | None = None
    explanation: str | None = None

    @property
    def seq(self) -> int | None:
        said = self.message or self.call
        return said.seq if said else None

    def because(self, reason: str) -> "Row":
        self.reason, self.explanation = reason, _EXPLANATIONS[reason]
        return self


def _model_steps(pieces: list[Piece]) -> list[Row]:
    """A row for each call, with its result, and one for each other piece."""
    rows: list[Row] = []
    unanswered: dict[str | None, list[Row]] = {}
    for piece in pieces:
        if piece.kind == "result" and (waiting := unanswered.get(piece.call_id)):
            row = waiting.pop(0)
            row.pieces.append(piece)
            for words, reason in _STAND_INS.items():
                if words in piece.text[:100]:
                    row.because(reason)
        else:
            rows.append(Row(pieces=[piece]))
            if piece.kind == "call":
                unanswered.setdefault(piece.call_id, []).append(rows[-1])
    return rows


def _left_out(row: Row) -> Row:
    return row if row.reason else row.because("call_left_out")


def _steps(calls: list[Row], pieces: list[Piece]) -> Row:
    """A budget cuts the oldest steps, so calls are matched from the last that had been made."""
    rows = _model_steps(pieces)
    made = [row for row in calls if row.reason != "later"]
    sent = [row for row in rows if row.pieces[0].kind == "call"]
    dropped: list[Row] = []
    while made and sent:
        call = made[-1].call
        # With as many on each side, a name that differs is the format's alias.
        if len(made) == len(sent) or (call and call.name == sent[-1].pieces[0].label):
            sent.pop().call = made.pop().call
        elif len(made) > len(sent):
            dropped.append(made.pop())
        else:
            sent.pop()
    for row in rows:
        if row.pieces[0].kind == "call" and row.call is None:
            row.because("unlisted_call")
    later = [row for row in calls if row.reason == "later"]
    return Row(steps=[*map(_left_out, made + dropped[::-1]), *rows, *later])


def _model_only(piece: Piece) -> Row:
    if piece.kind in ("instructions", "tools"):
        return Row(pieces=[piece]).because(piece.kind)
    if piece.kind == "extra":
        return Row(pieces=[piece]).because("block")
    return Row(pieces=[piece]).because(
        "summary" if piece.text.startswith(_SUMMARY) else "model_only"
    )


def _unsent(rows: list[Row]) -> Iterator[Row]:
    for are_calls, group in groupby(rows, lambda row: row.call is not None):
        run = list(group)
        yield from [_steps(run, [])] if are_calls else run


def _between(left: list[Row], pieces: list[Piece]) -> Iterator[Row]:
    """The rows between two messages that both sides have.

    Instructions come first, then what was cut, then the model's pieces, then what came later.
    """
    while pieces and pieces[0].kind in ("instructions", "tools"):
        yield _model_only(pieces.pop(0))
    steps = [n for n, piece in enumerate(pieces) if piece.kind in _STEP_KINDS]
    messages = [n for n, row in enumerate(left) if row.message]
    # If the model has steps here, they may be the calls that follow the last message to be cut.
    may_be_cut = messages if steps else range(len(left))
    cut = max((n + 1 for n in may_be_cut if left[n].reason in _BEFORE_THE_CUT), default=0)
    later = min((n for n in messages if n >= cut), default=len(left))
    yield from _unsent(left[:cut])
    calls = left[cut:later]
    first, past_last = (steps[0], steps[-1] + 1) if steps else (0, 0)
    yield from map(_model_only, pieces[:first])
    if calls or pieces[first:past_last]:
        yield _steps(calls, pieces[first:past_last])
    yield from map(_model_only, pieces[past_last:])
    yield from _unsent(left[later:])


def _call_row(call: ToolCall, unpaired: list[Row], last_seq: int) -> Row:
    """If the call turns out not to be sent, that is for the reason of the message before it."""
    if call.seq > last_seq:
        return Row(call=call).because("later")
    if unpaired and unpaired[-1].reason in _BEFORE_THE_CUT:
        return Row(call=call, reason=unpaired[-1].reason, explanation=unpaired[-1].explanation)
    return Row(call=call)


def _lined_up(
    said: list[Message | ToolCall], why: dict[int, Explanation], context: Context
) -> Iterator[Row]:
    pieces = list(pieces_of(context))
    finder = Finder(pieces)
    unpaired: list[Row] = []
    drawn = 0
    for one in said:
        if isinstance(one, ToolCall):
            unpaired.append(_call_row(one, unpaired, context.seq))
            continue
        verdict = why[one.position]
        row = Row(one, reason=verdict.reason, explanation=verdict.explanation)
        if verdict.sent and (run := finder.find(one, drawn)):
            yield from _between(unpaired, pieces[drawn : run.start])
            row.pieces = pieces[run.start : run.stop]
            yield row
            unpaired, drawn = [], run.stop
        else:
            unpaired.append(row.because("reworded") if verdict.sent and not row.reason else row)
    yield from _between(unpaired, pieces[drawn:])


def compare(store: Store, task_id: str, view: View) -> list[Row]:
    """Both sides, each in its own order. The store's reads must share one snapshot."""
    why = {row.position: row for row in store.explain(task_id, **asdict(view))}
    said: list[Message | ToolCall] = [*store.messages(task_id), *store.tool_calls(task_id)]
    said.sort(key=lambda one: one.position)  # stable, so a reply's text is before its calls
    rows = list(_lined_up(said, why, view.context(store, task_id)))
    for row in (step for whole in rows for step in whole.steps or [whole]):
        if row.seq is not None and row.seq == view.seen_by:
            row.because("reply")
    return rows
