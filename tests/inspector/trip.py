"""A conversation with one of everything. docs/inspector.png shows it."""

from tests.support.talk import assistant, calls, response, result, user


def plan_a_trip(store):
    """Returns the `seq` of the last reply, which was made without the user's first message."""
    store.describe("trip", owner="ann", title="Three days in Lisbon")
    store.configure("trip", "You are a travel assistant. Check times before you book.")
    store.append("trip", user("I am planning three days in Lisbon. I am vegan, by the way."))
    reply(store, assistant("Noted. Alfama is a good base: most sights are a walk away."), 48, 16)

    store.append("trip", user("Book me the train to Sintra for Saturday."))
    for id, name, arguments, output in (
        ("c1", "timetable", '{"to": "Sintra", "day": "Saturday"}', "09:11, 09:41, 10:11"),
        ("c2", "book_train", '{"departs": "09:11"}', None),
    ):
        store.append("trip", calls("openai_chat", id, name=name, arguments=arguments))
        if output:
            store.append("trip", result("openai_chat", id, output))
    store.fail("trip", step="book_train", reason="timeout")

    store.append("trip", user("Where should I eat?"), turn_id="dinner")
    store.append("trip", assistant("For lunch or for dinner?"))
    store.regenerate("trip", "dinner", user("Where should I have dinner tonight?"))
    (research,) = calls("openai_chat", "c3", name="research", arguments='{"for": "dinner"}')
    reply(store, research, 171, 19)
    call = store.open_calls("trip")[-1].call
    store.describe("tables", title="Find a table near Alfama")
    store.spawn("trip", call, "tables", user("Who has a table at eight?"), queued=False)
    store.append("tables", assistant("The steak house on the square."))
    store.answer("trip", call, "The steak house on the square.")
    seq = reply(store, assistant("Try the steak house on the square."), 164, 9, last_turns=2)
    store.annotate("trip", seq, {"rating": "down", "comment": "I told you I am vegan!"})
    return seq


def reply(store, message, input, output, **window):
    """Stores a whole response, with the request that it was made from."""
    finish = "tool_calls" if "tool_calls" in message else "stop"
    whole = response("openai_chat", "", id=str(input), fresh=input, output=output)
    whole["model"] = "example-model"
    whole["choices"][0] |= {"message": message, "finish_reason": finish}
    return store.append("trip", whole, seen=store.context("trip", **window)).seq
