"""A reader that knows only what `feed` has told it."""

from dataclasses import fields, replace

from turnlog import Extension, Removal, ToolCall


class Screen:
    def __init__(self, task, **options):
        self.task, self.options, self.cursor = task, options, 0
        self.held = {"message": {}, "call": {}, "reasoning": {}, "turn": {}}

    def catch_up(self, store):
        """Applies what is new, and returns those parts."""
        feed = store.feed(self.task, self.cursor, **self.options)
        self.cursor = feed.cursor
        for part in feed.parts:
            rows, key = self.held[part.kind], (part.position, 0)
            if isinstance(part.data, Removal):
                for gone in [k for k in rows if part.position <= k[0] <= part.data.through]:
                    del rows[gone]
            elif isinstance(part.data, Extension):
                rows[key] = replace(rows[key], content=part.data.added_to(rows[key].content))
            else:
                rows[part.position, getattr(part.data, "call", 0)] = part.data
        return feed.parts

    def rows(self, kind):
        return sorted(self.held[kind].values(), key=lambda row: getattr(row, "position", 0))

    def assert_is_current(self, store):
        self.catch_up(store)
        assert self.rows("message") == store.messages(self.task)
        names = [field.name for field in fields(ToolCall)]
        calls = [ToolCall(*(getattr(call, name) for name in names)) for call in self.rows("call")]
        assert calls == store.tool_calls(self.task)
        wanted = store.reasoning(self.task) if self.options.get("reasoning") else []
        assert self.rows("reasoning") == wanted
        for row in self.rows("message"):
            if turn := self.held["turn"].get((row.position, 0)):
                assert (turn.turn_id, turn.ending) == (row.turn_id, row.turn_ending)
                assert turn.delivery_status == row.delivery_status
        fresh = Screen(self.task, **self.options)
        fresh.catch_up(store)
        assert self.held == fresh.held
