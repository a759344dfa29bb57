"""Random conversations: mostly ordinary steps, with each kind of trouble now and then."""

import itertools
import json
from contextlib import suppress

import turnlog
from tests.support import talk

TEXTS = ["Yes.", "Yes.", "é😀", 'a "quote" \\', "two\n\nlines", " padded ", "ends\n", '{"a": 1}']
OUTPUTS = [*TEXTS, "é \\u00e9 \\", "", " ", "\n", "\u00a0", "\nlate", "x" * 3000]
ARGUMENTS = ['{"q":1}', '{"q": "é \\"x\\""}', "{}", '{"q":"\\u00e9"}']
ONLY_AS_TEXT = ["", "not json", "[1]", '"twice"', '{"cut']
NAMES = ["look_up", "look_up", "look_up", "files.read", "9lives", "n" * 100]
IDS = ["again", "a:b", "i" * 50]
THOUGHTS = {
    "anthropic": {"type": "thinking", "thinking": "hm", "signature": "signed"},
    "bedrock": {"reasoningContent": {"reasoningText": {"text": "hm", "signature": "signed"}}},
    "gemini": {"text": "hm", "thought": True, "thoughtSignature": "c2lnbmVk"},
}


class Chatter:
    """Each call of `act` adds a step, or some trouble, to a task in one of `formats`."""

    def __init__(self, store, task, formats, chance):
        self.store, self.task, self.formats, self.chance = store, task, formats, chance
        self.numbers = itertools.count()

    def act(self):
        usual = [self.ask, self.reply, self.use_tools]
        trouble = [self.instruct, self.stream, self.end, self.retract, self.summarise, self.orphan]
        self.format = self.chance.choice(self.formats)
        with suppress(
            turnlog.TurnEnded, turnlog.WrongState, turnlog.InvalidInput, turnlog.NotFound
        ):
            self.chance.choice(trouble if self.sometimes() else usual)()

    def sometimes(self):
        return self.chance.random() < 0.2

    def text(self):
        return f"{next(self.numbers)} {self.chance.choice(TEXTS)}"

    def append(self, *messages):
        as_json = json.dumps(messages, ensure_ascii=self.sometimes())
        meta = {"audience": "model"} if self.chance.random() < 0.03 else None
        self.store.append(self.task, as_json, self.format, meta=meta)

    def ask(self):
        blocks = [talk.text_block(self.format, self.text()) for _ in range(1 + self.sometimes())]
        asked = [talk.user(blocks, self.format), talk.user(self.text(), self.format)]
        self.append(self.chance.choice(asked))

    def reply(self):
        if self.sometimes():
            self.store.delta(self.task, "streamed")
        if self.sometimes():
            self.append(talk.response(self.format, self.text(), id=str(next(self.numbers))))
        else:
            self.append(talk.assistant(self.text(), self.format))

    def use_tools(self):
        ids = [
            self.chance.choice(IDS) if self.sometimes() else f"c{next(self.numbers)}"
            for _ in range(self.chance.choice([1, 1, 2, 3]))
        ]
        as_text = self.format.startswith("openai") and self.sometimes()
        made = talk.calls(
            self.format,
            *ids,
            text=self.text() if self.sometimes() else None,
            name=self.chance.choice(NAMES),
            arguments=self.chance.choice(ONLY_AS_TEXT if as_text else ARGUMENTS),
        )
        self.append(*(self.with_thought(made) if self.sometimes() else made))
        if self.sometimes():
            self.answer_through_turnlog()
        else:
            self.answer(self.chance.sample(ids, len(ids) - self.sometimes()))

    def with_thought(self, made):
        if self.format == "openai_responses":
            number = next(self.numbers)
            kept = [
                {**item, "id": f"{'fc' if 'call_id' in item else 'msg'}_{number}_{n}"}
                for n, item in enumerate(made)
            ]
            return [{"type": "reasoning", "id": f"rs_{number}", "summary": []}, *kept]
        if self.format in THOUGHTS:
            talk.blocks(made[0]).insert(0, THOUGHTS[self.format])
        return made

    def output(self):
        if not self.sometimes():
            return self.chance.choice(OUTPUTS)
        if self.format == "gemini":
            return self.chance.choice([{"degrees": 20, "sky": "é"}, {"error": "no"}, {"error": ""}])
        return [talk.text_block(self.format, self.text())]

    def answer(self, ids):
        results = [talk.result(self.format, id, self.output()) for id in ids]
        if results and results[0].get("role") == "user" and not self.sometimes():
            results = [talk.user([talk.blocks(result)[0] for result in results], self.format)]
        for result in results:
            self.append(result)

    def answer_through_turnlog(self):
        for call in reversed(self.store.open_calls(self.task)):
            output = self.chance.choice(OUTPUTS)
            self.store.answer(self.task, call.call, output, is_error=self.sometimes())

    def orphan(self):
        self.answer(["unknown"])

    def instruct(self):
        self.append(talk.system(self.text(), self.format))

    def stream(self):
        self.store.delta(self.task, self.chance.choice([" ", self.text()]))

    def end(self):
        self.chance.choice([self.store.fail, self.store.cancel])(self.task)

    def retract(self):
        if events := self.store.events(self.task):
            self.store.retract(self.task, self.chance.choice(events).seq)

    def summarise(self):
        if messages := self.store.messages(self.task):
            self.store.compact(self.task, self.text(), self.chance.choice(messages).turn_id)
