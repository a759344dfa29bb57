"""`turnlog import` and `turnlog export`."""

import json

import pytest

import turnlog
from tests.support.command import runner, spawn
from tests.support.talk import (
    DIALECTS,
    FORMATS,
    assistant,
    calls,
    items,
    story,
    tools,
    untyped,
    user,
)
from tests.support.wire import without_alias


def lines(*rows):
    return "".join(f"{row if isinstance(row, str) else json.dumps(row)}\n" for row in rows)


def chat(id, *messages):
    return {"id": id, "messages": list(messages)}


def seen(store, task):
    return [message.content for message in store.messages(task)]


def stored_texts(db):
    query = "SELECT data::text FROM turnlog.trace_events ORDER BY task_id, seq"
    return [text for (text,) in db.execute(query)]


@pytest.fixture
def cli(dsn_as):
    return runner(dsn_as("turnlog_service"))


@pytest.fixture
def load(cli):
    return lambda text, *flags, **options: cli("import", "-", *flags, input=text, **options)


@pytest.fixture
def elsewhere(cluster, template):
    """A second database."""
    with cluster.database(template.template_dbname) as name:
        yield cluster.dsn(name)


def test_the_recorded_conversations_come_back_byte_for_byte(shared, dsn, cli, store, elsewhere):
    expected = {}
    for format in FORMATS:
        path = shared / "conversations" / f"{format}.jsonl"
        cli("import", path)
        assert cli("import", path, "--format", format).stdout.startswith("Imported 0 messages")
        for line in path.read_bytes().decode().rstrip("\n").split("\n"):
            row = json.loads(line)
            # Each line ends with its request: "system", if any, and then "messages".
            key = "system" if "system" in row else "messages"
            request = line[line.index(f',"{key}":') + 1 :]
            if format == "gemini" and key == "system":
                request = request.replace('"system"', '"systemInstruction"', 1)
            request = request.replace('"messages":', f'"{DIALECTS[format].list_key}":', 1)
            expected[row["id"]] = "{" + request
    assert len(expected) == 320
    assert {task: without_alias(task, store.context_json(task)) for task in expected} == expected
    assert runner(dsn)("verify").stdout == "Verified 320 tasks: no differences.\n"

    exported = cli("export").stdout_bytes
    runner(elsewhere)("import", "-", input=exported)
    with turnlog.Store(elsewhere) as copy:
        assert {task: without_alias(task, copy.context_json(task)) for task in expected} == expected
    assert runner(elsewhere)("export").stdout_bytes == exported


def test_the_text_of_each_message_is_stored_and_exported_as_it_was(load, cli, db):
    messages = [
        '{"z":1.0, "role" : "user","content":"\\u00e9\\/é\u2028","n":[1e23,-0,1E400,'
        f"{'9' * 30},{'7' * 5000}]}}",
        '{"role":"assistant","content":"nul \\u0000, half \\ud83d, whole \\uD83D\\uDE00"}',
    ]
    text = lines(f'{{"id":"t","format":"openai_chat","messages":[{",".join(messages)}]}}')
    load(text)
    assert stored_texts(db) == messages
    assert cli("export").stdout_bytes == text.encode()
    assert "1 unchanged" in load(text).stdout


def test_without_ids_twins_both_survive_and_a_second_run_adds_nothing(load, store):
    rows = [{"messages": [user("a")]}, {"messages": [user("a")]}, {"messages": [user("b")]}]
    assert "3 new" in load(lines(*rows)).stdout
    assert "3 unchanged" in load(json.dumps(rows[::-1], indent=2, sort_keys=True)).stdout
    assert sorted(task.preview for task in store.tasks()) == ["a", "a", "b"]


def test_two_tenants_can_import_one_file_without_ids(load, cli):
    for tenant in ("acme", "zenith"):
        load(lines({"messages": [user("a")]}), "--tenant", tenant)
        assert len(cli("export", "--tenant", tenant).stdout.splitlines()) == 1
    assert cli("export").stdout == ""


def test_a_conversation_that_has_grown_gets_only_its_new_messages(load, store):
    load(lines(chat(7, user("a"))))
    grown = load(lines(chat(7, user("a"), assistant("b"), user("a"))))
    assert grown.stdout.startswith("Imported 2 messages. Conversations: 0 new, 1 extended")
    assert "1 unchanged" in load(lines(chat(7, user("a")))).stdout
    assert seen(store, "7") == ["a", "b", "a"]
    assert store.claim("worker") is None


def test_other_content_under_a_stored_id_is_refused(load, store):
    text = lines(
        chat("t", user("a"), assistant("b")), chat("t", user("a"), assistant("c"), user("d"))
    )
    assert load(text, exit_code=1).stderr == (
        "line 2: task t is already stored, and its message 2 is another\n"
    )
    assert seen(store, "t") == ["a", "b"]


def test_importing_again_brings_back_nothing_that_was_removed(load, store, admin, db):
    text = lines(*(chat(name, user("a"), assistant("secret")) for name in ("erased", "redacted")))
    load(text)
    admin.erase("erased")
    admin.redact("redacted", 2)
    result = load(text, exit_code=1)
    assert "1 unchanged, 1 refused" in result.stdout
    assert "secret" not in str(stored_texts(db))


BAD = {
    "nonsense": "not JSON",
    '{"messages": [': "the line ends before its object does",
    '{"messages": [{"role": "user", "content": NaN}]}': "NaN",
    "[1, 2]": "must be an object",
    '{"id": "x"}': 'no "messages"',
    '{"role": "user", "content": "a"}': "this is one message",
    '{"messages": "a"}': "must be a list",
    '{"messages": []}': "is empty",
    '{"messages": [], "messages": []}': "twice",
    '{"messages": ["a"]}': "must be a JSON object",
    '{"messages": ' + "[" * 100_000: "nests too deeply",
    json.dumps(chat("x", user("a"), {"role": "robot"})): '"role" must be',
    json.dumps(chat("a\0", user("a"))): "NUL",
    json.dumps(chat("x" * 600, user("a"))): "512 bytes",
    json.dumps(chat(["x"], user("a"))): '"id" must be',
    json.dumps(chat("x", user("a")) | {"format": "cohere"}): '"format" must be',
    json.dumps(chat("x", user("a")) | {"message_meta": []}): "one entry for each",
    json.dumps(chat("x", user("a"), {}) | {"format": FORMATS[:2]}): "not a message",
    json.dumps(chat("x", user("caf\udce9")), ensure_ascii=False): "save the file as UTF-8",
}


def test_each_bad_line_is_named_and_loses_no_other(load, store):
    rows = [row for n, bad in enumerate(BAD) for row in (chat(f"good{n}", user("a")), bad)]
    result = load(lines(*rows).encode(errors="surrogateescape"), exit_code=1)
    errors = result.stderr.splitlines()
    for n, (error, cause) in enumerate(zip(errors, BAD.values(), strict=True), 1):
        assert error.startswith(f"line {2 * n}: ") and cause in error
    assert {task.task_id for task in store.tasks()} == {f"good{n}" for n in range(len(BAD))}


def test_an_empty_file_and_keys_that_are_not_stored_get_a_warning(load):
    assert "no conversation" in load("").stderr
    text = lines(chat("t", user("a")) | {"seed": 1, "source": "web"})
    assert load(text).stderr.endswith("not stored, such as: seed, source\n")


def test_a_message_of_another_format_is_told_which(load):
    call = {"type": "tool_use", "id": "c", "name": "f", "input": {}}
    text = lines(chat("t", user("a"), assistant([call])))
    assert "looks like anthropic" in load(text, "--format", "openai_chat", exit_code=1).stderr


@pytest.mark.parametrize("format", ["gemini", "bedrock"])
def test_the_command_shows_and_translates_gemini_and_bedrock(load, cli, format):
    load(lines(chat("t", user("Hi", format), assistant("Hello", format))), "--format", format)
    assert "Hello" in cli("show", "t").stdout
    for target in FORMATS:
        context = json.loads(cli("context", "t", "--format", target).stdout)
        assert (
            story(untyped(context)) == story({"messages": [user("Hi"), assistant("Hello")]}) != []
        )


def test_text_with_a_system_prompt_apart_is_anthropics(load, store):
    text = lines({"id": "t", "system": "Be brief.", "messages": [user("a")]})
    load(text)
    assert store.context("t") == {"system": "Be brief.", "messages": [user("a")]}


def test_the_same_messages_under_another_format_get_a_warning(load):
    load(lines(chat("t", user("a"))))
    again = load(lines(chat("t", user("a"))), "--format", "anthropic")
    assert "keeps them as openai_chat" in again.stderr


def test_imports_that_race_through_pipes_store_each_message_once(dsn, db):
    text = lines(*(chat(n, user("a"), assistant("b")) for n in range(100))).encode("utf-16")
    racers = [spawn("import", "-", "--dsn", dsn) for _ in range(3)]
    for racer in racers:
        racer.stdin.write(text)
        racer.stdin.flush()
    for racer in racers:
        racer.stdin.close()
    for racer in racers:
        with racer:
            assert (racer.stderr.read(), racer.wait()) == (b"", 0)
    assert len(stored_texts(db)) == 200


def test_a_round_trip_shows_nothing_that_was_hidden(cli, store, elsewhere):
    store = store.for_tenant("acme")
    store.append("t", user("question"))
    store.append("t", user("secret reminder"), meta={"audience": "model"})
    store.append("t", assistant("secret gated"), meta={"message_type": "debug"})
    store.delta("t", "secret", meta={"message_type": "debug"})
    store.append("t", assistant("secret gated by its delta"), meta={"model": "m"})
    store.retract("t", store.append("t", assistant("gone retracted")).seq)
    store.fail("t", step="gone step", reason="gone reason")
    store.rewind("t", store.append("t", [user("gone rewound"), assistant("gone too")]).turn_id)
    store.append("t", user("next"), "anthropic", meta={"attachments": [{"name": "a.pdf"}]})
    store.compact("t", "gone summary", "~1")

    exported = cli("export", "--tenant", "acme").stdout
    assert "gone" not in exported
    assert "1 unchanged" in cli("import", "-", "--tenant", "acme", input=exported).stdout
    runner(elsewhere)("import", "-", input=exported)
    with turnlog.Store(elsewhere) as copy:
        assert seen(copy, "t") == ["question", *["This message is not available."] * 2, "next"]
        assert copy.messages("t")[-1].attachments == [{"name": "a.pdf"}]
        assert [event.format for event in copy.history("t")][-2:] == ["openai_chat", "anthropic"]
        assert "secret gated" not in copy.context_json("t")


def test_a_result_from_answer_comes_back_with_its_call(cli, store, elsewhere):
    store.append_event("t", "trace.note")  # which is not exported, so every seq changes
    store.append("t", [user("Go"), *calls("openai_chat", "a", "b")])
    store.answer("t", store.open_calls("t")[1].call, "Sunny")
    runner(elsewhere)("import", "-", input=cli("export", "t").stdout)
    with turnlog.Store(elsewhere) as copy:
        assert copy.context("t") == store.context("t")


def test_export_is_in_conversation_order_and_one_line_each(cli, store):
    store.append("t", json.dumps(user("first"), indent=2), turn_id="1")
    store.append("t", user("second"))
    store.append("t", assistant("to the first"), turn_id="1")
    (line,) = cli("export", "t").stdout.splitlines()
    assert json.loads(line)["messages"] == [
        user("first"),
        assistant("to the first"),
        user("second"),
    ]


def test_an_export_carries_the_instructions_and_tools_in_force(store, cli, elsewhere):
    thought = {"type": "thinking", "thinking": "Hmm.", "signature": "s"}
    store.configure("t", "Be long.")
    store.configure("t", "Be brief.", tools("anthropic", "look_up"), "anthropic")
    store.append("t", [user("q"), assistant([thought, {"type": "text", "text": "a"}])], "anthropic")
    exported = cli("export").stdout_bytes
    runner(elsewhere)("import", "-", input=exported)
    assert runner(elsewhere)("export").stdout_bytes == exported
    with turnlog.Store(elsewhere) as copy:
        for format in FORMATS:
            assert copy.context_json("t", format) == store.context_json("t", format)


def test_an_import_configures_only_a_task_that_never_was(store, load, cli):
    configured = {"configured": {"system": "Old."}}
    load(lines(chat("t", user("q"))))
    load(lines(chat("t", user("q")) | configured))
    assert items(store.context("t"))[0]["content"] == "Old."
    store.configure("t")
    load(lines(chat("t", user("q"), assistant("a")) | configured))
    assert items(store.context("t")) == [user("q"), assistant("a")]
    assert "configured" not in json.loads(cli("export").stdout)


@pytest.mark.parametrize(
    "configured", ["Be brief.", {"prompt": "x"}, {"tools": [{"x": 1}]}], ids=str
)
def test_a_bad_configuration_refuses_its_whole_conversation(store, load, configured):
    done = load(lines(chat("t", user("q")) | {"configured": configured}), exit_code=1)
    assert "line 1: " in done.stderr
    assert store.events("t") == []
