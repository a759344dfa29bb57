"""`feed`: what is new since a cursor, and no more."""

import pytest

from tests.support.checks import chat, every_format, held, lapse
from tests.support.screen import Screen
from tests.support.talk import assistant, calls, result, user
from tests.views.test_ui import eventful_day
from turnlog import Extension, Feed, PermissionDenied, Store, TaskErased, TurnState

ROWS_READ = """SELECT sum(seq_tup_read + coalesce(idx_tup_fetch, 0)) FROM pg_stat_xact_user_tables
               WHERE schemaname = 'turnlog'"""
counts_rows = pytest.mark.not_on_citus("counts the rows that one server reads")


@pytest.fixture
def ui(dsn_as):
    with Store(dsn_as("turnlog_ui")) as opened:
        yield opened


@pytest.fixture
def screen(store, ui):
    store.append("t", user("q"), turn_id="1")
    opened = Screen("t")
    opened.catch_up(ui)
    return opened


def news(screen, store):
    found = [part.data for part in screen.catch_up(store)]
    screen.assert_is_current(store)
    return found


def rows_read(db, read):
    with db.transaction():
        before = db.execute(ROWS_READ).fetchone()[0]
        read(Store(db))
        return db.execute(ROWS_READ).fetchone()[0] - before


def stream(db, task, count, kind="text"):
    db.execute(
        "SELECT turnlog.append_event(%s, 'delta', json_build_object('text', 'w', 'kind', %s::text))"
        " FROM generate_series(1, %s)",
        [task, kind, count],
    )


def test_a_reader_that_returns_at_any_point_ends_with_exactly_the_rows(store, db, ui):
    always, away = Screen("t"), []
    for _ in eventful_day(store, db):
        away.append(Screen("t"))
        away[-1].catch_up(ui)
        always.assert_is_current(ui)
    for screen in away:
        screen.assert_is_current(ui)


def test_a_stream_is_sent_as_the_text_that_was_added(store, ui, screen):
    store.delta("t", "Hel")
    assert [row.content for row in news(screen, ui)] == ["Hel"]
    store.delta("t", "lo")
    store.delta("t", ",\x1b\0 ")
    assert news(screen, ui) == [Extension("lo,\ufffd\ufffd ")]
    assert ui.feed("t", screen.cursor) == Feed([], screen.cursor)


def test_a_split_surrogate_pair_takes_back_its_first_half(store, ui, screen):
    store.delta("t", "a\ud83d")
    store.delta("t", "")
    assert [row.content for row in news(screen, ui)] == ["a\ufffd"]
    store.delta("t", "\ude00b")
    assert news(screen, ui) == [Extension("😀b", drop=1)]
    store.delta("t", "\\ud83d")
    assert news(screen, ui) == [Extension("\\ud83d")]


def test_leading_blank_deltas_are_sent_with_the_first_word(store, ui, screen):
    store.delta("t", "\n")
    store.delta("t", " ")
    assert screen.catch_up(ui) == []
    store.delta("t", "Hi")
    assert [row.content for row in news(screen, ui)] == ["\n Hi"]


@pytest.mark.parametrize(("offset", "content"), [(0, "p!"), (3, "Help!")])
def test_an_offset_that_goes_back_replaces_the_row(store, ui, screen, offset, content):
    store.delta("t", "Hello")
    screen.catch_up(ui)
    store.delta("t", "p!", offset=offset)
    assert [row.content for row in news(screen, ui)] == [content]


def test_a_gated_stream_sends_no_text_until_its_type_is_allowed(store, db, ui, screen):
    store.delta("t", "secret", meta={"message_type": "draft"})
    assert "secret" not in repr(news(screen, ui))
    store.delta("t", " more")
    assert news(screen, ui) == []
    db.execute("INSERT INTO turnlog.allowed_types VALUES ('draft')")
    assert news(screen, ui)[-1].content == "secret more"
    db.execute("DELETE FROM turnlog.allowed_types")
    store.delta("t", " secret")
    assert "secret" not in repr([news(screen, ui), screen.held])


@pytest.mark.parametrize("how", ["retract", "redact", "rewind"])
def test_a_hidden_stream_is_removed_and_sends_no_more(store, admin, ui, screen, how):
    seq = store.delta("t", "secret").seq
    screen.catch_up(ui)
    store.delta("t", " secret")
    getattr(admin, how)("t", "1" if how == "rewind" else seq)
    assert "secret" not in repr([news(screen, ui), screen.held])
    if how != "rewind":
        store.delta("t", " secret")
        assert news(screen, ui) == []


def test_a_discarded_attempt_is_removed(store, ui):
    store.submit("t", user("q"), "1")
    store.delta("t", "first", attempt=(claim := store.claim("w")).attempt)
    (screen := Screen("t")).catch_up(ui)
    lapse(store, claim)
    store.delta("t", "second", attempt=store.claim("w").attempt)
    assert news(screen, ui)[-1] == TurnState("1", "claimed", None)
    assert [row.content for row in screen.rows("message")] == ["q", "second"]


def test_the_cursor_moves_past_what_the_reader_is_not_shown(store, ui, screen):
    seq = store.delta("t", "Hmm", kind="reasoning").seq
    assert ui.feed("t", screen.cursor) == Feed([], seq)


@every_format
def test_only_a_service_gets_payloads_and_only_changed_calls_are_sent(store, ui, screen, format):
    store.append("t", calls(format, "a", "b"), format)
    full = Screen("t", payloads=True)
    full.catch_up(store)
    assert [(c.state, c.arguments) for c in news(screen, ui)] == [("open", None)] * 2
    assert all(isinstance(call.arguments, dict) for call in full.rows("call"))
    store.append("t", result(format, "b", "found"), format)
    assert [(c.state, c.output) for c in news(screen, ui)] == [("answered", None)]
    assert [(c.state, c.output) for c in news(full, store)] == [("answered", "found")]
    for option in ("payloads", "reasoning"):
        with pytest.raises(PermissionDenied):
            ui.feed("t", **{option: True})


def test_a_call_shows_its_arguments_only_while_it_awaits_approval(store, ui):
    store.submit("t", user("q"), "1")
    claim = store.claim("w")
    store.append("t", calls("openai_chat", "a", "b", "c"), attempt=claim.attempt)
    (screen := Screen("t")).catch_up(ui)
    first, second, _ = store.open_calls("t")
    store.request_approval(*held(claim), [first.call, second.call])
    assert news(screen, ui)[-1] == TurnState("1", "waiting", None, "approval")
    assert [c.arguments for c in screen.rows("call")] == [first.arguments, second.arguments, None]
    store.decide("t", first.call, True)
    store.decide("t", second.call, False, "no")
    assert news(screen, ui)[-1] == TurnState("1", "pending", None)
    assert [(c.approval, c.arguments, c.output) for c in screen.rows("call")] == [
        (approval, None, None) for approval in ("approved", "denied", None)
    ]


def test_a_retracted_result_opens_its_call_again(store, ui, screen):
    made = store.append("t", calls("openai_chat", "a"))
    answer = store.append("t", result("openai_chat", "a", "r"))
    for hidden, states in [(answer, ["open"]), (made, [])]:
        screen.catch_up(ui)
        store.retract("t", hidden.seq)
        news(screen, ui)
        assert [call.state for call in screen.rows("call")] == states


def test_streamed_reasoning_gives_way_to_its_message_even_once_pruned(store, admin):
    store.append("t", user("q"))
    store.delta("t", "Hm", kind="reasoning")
    (screen := Screen("t", reasoning=True)).catch_up(store)
    store.delta("t", "m.", kind="reasoning")
    assert news(screen, store) == [Extension("m.")]
    store.append("t", assistant("a") | {"reasoning_content": "Hmm."})
    assert admin.prune("t") == 2
    news(screen, store)
    assert [(r.content, r.streamed) for r in screen.rows("reasoning")] == [("Hmm.", False)]


def test_a_switch_removes_one_version_and_sends_the_other_whole(store):
    thinks = {"reasoning_content": "Hmm."}
    store.append("t", user("q"), turn_id="1")
    store.append("t", calls("openai_chat", "a", text="first")[0] | thinks)
    store.delta("t", "More", kind="reasoning")
    (screen := Screen("t", reasoning=True)).catch_up(store)
    second = store.regenerate("t", "1").turn_id
    store.delta("t", "second")
    for version, reply, calls_made in [(second, "second", 0), ("1", "first", 1)] * 2:
        store.switch("t", version)
        news(screen, store)
        assert [row.content for row in screen.rows("message")] == ["q", reply]
        assert [turn.turn_id for turn in screen.rows("turn")] == [version]
        assert (len(screen.rows("call")), len(screen.rows("reasoning"))) == (
            calls_made,
            2 * calls_made,
        )


def test_an_annotation_replaces_its_row(store, ui, screen):
    store.annotate("t", 1, {"liked": True})
    assert [row.annotations for row in news(screen, ui)] == [[{"liked": True}]]


def test_a_cursor_from_before_a_delete_is_refused(store, ui, screen):
    store.delete("t")
    store.append("t", user("again"))
    with pytest.raises(TaskErased):
        screen.catch_up(ui)
    Screen("t").assert_is_current(ui)


def test_another_tenants_task_is_empty_and_an_erased_one_is_refused(store, admin, ui):
    chat(store, 1)
    assert ui.for_tenant("other").feed("t") == ui.feed("unknown") == Feed([], 0)
    admin.erase("t")
    with pytest.raises(TaskErased):
        ui.feed("t", 1)


@pytest.mark.fresh_database
@counts_rows
def test_a_poll_reads_no_more_of_a_long_task_turn_and_stream(store, db):
    def cost(task, size):
        store.append(task, [m for _ in range(size) for m in (user("q"), assistant("a"))])
        step = [*calls("openai_chat", "a", text="So"), result("openai_chat", "a", "r")]
        store.append(task, [user("q"), *step * size])
        stream(db, task, size, "reasoning")
        stream(db, task, size)
        costs = []
        for write in (
            lambda: [stream(db, task, 2, kind) for kind in ("reasoning", "text")],
            lambda: store.append(task, step),
            lambda: store.append(task, step),
            lambda: store.complete(task),
        ):
            cursor = store.feed(task).cursor
            write()
            options = {"cursor": cursor, "reasoning": len(costs) != 1, "payloads": True}
            costs.append(rows_read(db, lambda s, options=options: s.feed(task, **options)))
        return costs

    assert cost("long", 200) == cost("short", 20)  # PL/pgSQL fetches ten rows ahead


@pytest.mark.fresh_database
@counts_rows
def test_reasoning_is_linear_in_the_streams_of_one_turn(store, db):
    def cost(task, attempts):
        store.submit(task, user("q"), "1")
        for _ in range(attempts):
            claim = store.claim("w")
            store.delta(task, "Hmm", kind="reasoning", attempt=claim.attempt)
            store.suspend(*held(claim))
            store.requeue(task, "1")
        store.cancel(task, "1")
        assert len(store.reasoning(task)) == attempts
        return rows_read(db, lambda s: [s.reasoning(task), s.feed(task, reasoning=True)])

    assert cost("many", 100) < 11 * cost("few", 10)
