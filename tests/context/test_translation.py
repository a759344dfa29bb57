"""Any format from any other, and conversations that mix them."""

import base64
import itertools

import pytest

from tests.support.checks import (
    assert_story,
    every_format,
    valid_context,
)
from tests.support.talk import (
    FORMATS,
    assistant,
    calls,
    items,
    result,
    said,
    spelled,
    system,
    text_block,
    untyped,
    user,
)

BASE64 = "QUJDREVGR0g="
PNG, PDF = f"data:image/png;base64,{BASE64}", f"data:application/pdf;base64,{BASE64}"
URL = "https://example.com/cat.png"


def inline(media_type):
    return {"type": "base64", "media_type": media_type, "data": BASE64}


MEDIA = {
    "inline image": {
        "openai_chat": {"type": "image_url", "image_url": {"url": PNG}},
        "openai_responses": {"type": "input_image", "image_url": PNG, "detail": "auto"},
        "anthropic": {"type": "image", "source": inline("image/png")},
        "gemini": {"inlineData": {"mimeType": "image/png", "data": BASE64}},
        "bedrock": {"image": {"format": "png", "source": {"bytes": BASE64}}},
    },
    "linked image": {
        "openai_chat": {"type": "image_url", "image_url": {"url": URL}},
        "openai_responses": {"type": "input_image", "image_url": URL, "detail": "auto"},
        "anthropic": {"type": "image", "source": {"type": "url", "url": URL}},
        "gemini": {"fileData": {"mimeType": "image/png", "fileUri": URL}},
    },
    "file": {
        "openai_chat": {"type": "file", "file": {"filename": "a.pdf", "file_data": PDF}},
        "openai_responses": {"type": "input_file", "filename": "a.pdf", "file_data": PDF},
        "anthropic": {"type": "document", "source": inline("application/pdf"), "title": "a.pdf"},
    },
}
IMAGE = MEDIA["inline image"]
every_medium = pytest.mark.parametrize(
    ("kind", "format"), [(kind, format) for kind in MEDIA for format in MEDIA[kind]]
)


def with_tools(format):
    reply = calls(format, "a", text="Looking.", arguments='{"z":1.0,"a":[null]}')
    return spelled(format, [user("q"), *reply, result(format, "a", "r"), assistant("Found.")])


@every_format
def test_instructions_text_and_tools_take_each_format_s_own_form(store, format):
    store.append("t", [system("Be brief."), *with_tools(format)], format)
    assert {target: untyped(valid_context(store, target)) for target in FORMATS} == {
        "openai_chat": {"messages": [system("Be brief."), *with_tools("openai_chat")]},
        "openai_responses": {"input": [system("Be brief."), *with_tools("openai_responses")]},
        "anthropic": {"system": "Be brief.", "messages": with_tools("anthropic")},
        "gemini": {
            "systemInstruction": {"parts": [{"text": "Be brief."}]},
            "contents": with_tools("gemini"),
        },
        "bedrock": {"system": [{"text": "Be brief."}], "messages": with_tools("bedrock")},
    }


@every_format
def test_with_no_format_named_the_context_is_in_the_stored_one(store, format):
    store.append("t", with_tools(format), format)
    assert items(store.context("t")) == with_tools(format)


@pytest.mark.parametrize("format", ["openai_chat", "openai_responses"])
def test_leading_instructions_become_anthropic_s_system_prompt(store, format):
    store.append("t", [system("One."), {"role": "developer", "content": "Two."}, user("q")], format)
    assert store.context("t", "anthropic") == {
        "system": [text_block("anthropic", "One."), text_block("anthropic", "Two.")],
        "messages": [user("q")],
    }


@pytest.mark.parametrize("format", ["openai_chat", "openai_responses"])
def test_a_later_instruction_reaches_anthropic_without_an_inline_system_role(store, format):
    store.append("t", [user("q"), assistant("a"), system("In French."), user("r")], format)
    context = valid_context(store, "anthropic")
    assert "system" not in [message["role"] for message in context["messages"]]
    assert str(context).count("In French.") == 1


@pytest.mark.parametrize("format", ["openai_chat", "openai_responses"])
def test_a_greeting_reaches_anthropic_after_a_user_message(store, format):
    store.append("t", [assistant("Welcome."), user("q")], format)
    assert said(valid_context(store, "anthropic")) == [
        ("user", "(no text)"),
        ("assistant", "Welcome."),
        ("user", "q"),
    ]


@every_medium
def test_images_and_files_are_translated_in_place(store, format, kind):
    def message(format):
        return user(
            [text_block(format, "Before"), MEDIA[kind][format], text_block(format, "after")], format
        )

    store.append("t", message(format), format)
    for target in MEDIA[kind]:
        assert items(untyped(valid_context(store, target))) == [message(target)]


@every_medium
def test_a_message_of_media_alone_is_a_row_with_an_attachment_and_no_base64(
    store, db, format, kind
):
    store.append("t", user([MEDIA[kind][format]], format), format)
    [row] = store.messages("t")
    assert (row.content, [a["type"] for a in row.attachments]) == ("", [kind.split()[-1]])
    assert BASE64 not in db.execute("SELECT t::text FROM turnlog.transcript t").fetchone()[0]
    for target in MEDIA[kind]:
        assert items(untyped(valid_context(store, target))) == [user([MEDIA[kind][target]], target)]


@pytest.mark.parametrize("format", ["openai_responses", "anthropic"])
def test_an_image_in_a_result_stays_in_it_or_follows_it(store, format):
    def answer(format):
        return result(format, "a", [text_block(format, "r"), IMAGE[format]])

    store.append("t", [user("q"), *calls(format, "a"), answer(format)], format)
    for target in ("openai_responses", "anthropic"):
        assert items(untyped(valid_context(store, target)))[2:] == [answer(target)]
    assert valid_context(store, "openai_chat")["messages"][2:] == [
        result("openai_chat", "a", "r"),
        user([IMAGE["openai_chat"]]),
    ]


@pytest.mark.parametrize(
    ("format", "block", "target"),
    [
        ("openai_chat", {"type": "file", "file": {"file_id": "file-1"}}, "anthropic"),
        ("openai_responses", {"type": "input_image", "file_id": "file-1"}, "anthropic"),
        *(
            ("anthropic", {"type": "image", "source": {"type": "file", "file_id": "f"}}, target)
            for target in ("openai_chat", "openai_responses")
        ),
        (
            "openai_chat",
            {"type": "input_audio", "input_audio": {"data": BASE64, "format": "wav"}},
            "anthropic",
        ),
    ],
)
def test_what_only_one_provider_understands_is_left_out_with_a_line_that_says_so(
    store, format, block, target
):
    store.append(
        "t", [user([block, text_block(format, "q")]), assistant("a"), user([block])], format
    )
    first, reply, (_, line) = said(valid_context(store, target))
    assert line.endswith(" was left out, because it cannot be sent to this model]")
    assert (first[1].replace("\n", ""), reply) == (f"{line}q", ("assistant", "a"))
    lost = "media_not_carried"
    assert [row.reason for row in store.explain("t", target)] == [lost, None, lost]


def test_an_uploaded_file_is_shared_by_both_openai_formats(store):
    store.append("t", user([{"type": "file", "file": {"file_id": "file-1"}}]))
    assert untyped(store.context("t", "openai_responses"))["input"] == [
        user([{"type": "input_file", "file_id": "file-1"}])
    ]


def test_a_reply_split_by_citations_is_one_text(store):
    cited = text_block("anthropic", "blue") | {"citations": [{"type": "char_location"}]}
    blocks = [text_block("anthropic", "It is "), cited, text_block("anthropic", ".")]
    store.append("t", [user("q"), assistant(blocks)], "anthropic")
    assert store.messages("t")[1].content == "It is blue."
    assert_story(store, [("user", "q"), ("assistant", "It is blue.")])


@pytest.mark.parametrize(("asked", "answered"), list(itertools.permutations(FORMATS, 2)))
def test_a_call_in_one_format_takes_a_result_in_another(store, asked, answered):
    store.append("t", [user("q"), *calls(asked, "a")], asked)
    store.append("t", result(answered, "a", "r"), answered)
    for target in FORMATS:
        expected = [user("q", target), *calls(target, "a"), result(target, "a", "r")]
        assert items(untyped(valid_context(store, target))) == expected


@pytest.mark.parametrize("order", [FORMATS[n:] + FORMATS[:n] for n in range(5)], ids="-".join)
def test_a_conversation_that_changes_provider_reads_as_one(store, order):
    def turn(format, n):
        return [
            user(f"q{n}", format),
            *calls(format, f"c{n}"),
            result(format, f"c{n}", "r"),
            assistant("a", format),
        ]

    for n, format in enumerate(order):
        store.append("t", turn(format, n), format)
    for target in FORMATS:
        assert items(untyped(valid_context(store, target))) == [
            m for n in range(5) for m in turn(target, n)
        ]


def test_a_plain_text_file_reaches_anthropic_as_a_document(store):
    file = {"filename": "a.txt", "file_data": "data:text/plain;base64,aGk="}
    store.append("t", user([{"type": "file", "file": file}]))
    source = {"type": "text", "media_type": "text/plain", "data": "hi"}
    assert valid_context(store, "anthropic")["messages"] == [
        user([{"type": "document", "source": source, "title": "a.txt"}])
    ]


@pytest.mark.parametrize("format", ["openai_chat", "openai_responses"])
def test_openai_s_audio_reaches_gemini_and_costs_a_budget_no_more_than_an_image(store, format):
    sound = BASE64.rstrip("=") + "A" * 100_001
    block = {"type": "input_audio", "input_audio": {"data": sound, "format": "wav"}}
    store.append("t", user([block]), format)
    assert items(store.context("t", format, max_tokens=5000)) == [user([block])]
    heard = {"inlineData": {"mimeType": "audio/wav", "data": sound}}
    assert items(valid_context(store, "gemini")) == [user([heard], "gemini")]


@every_medium
def test_explain_marks_exactly_the_messages_whose_attachment_does_not_cross(store, kind, format):
    store.append("t", user([MEDIA[kind][format], text_block(format, "q")], format), format)
    for target in FORMATS:
        context = store.context_json("t", target)
        crosses = BASE64 in context or f'"{URL}"' in context
        assert crosses == ((kind, target) != ("linked image", "bedrock"))
        [row] = store.explain("t", target)
        assert (row.sent, row.reason) == (True, None if crosses else "media_not_carried")


PICTURE = b"\x89PNG\r\n\x1a\n" + bytes(5000) + bytes(range(256))


@pytest.mark.parametrize("target", ["anthropic", "gemini", "bedrock"])
@pytest.mark.parametrize(
    "spelling",
    [
        base64.encodebytes(PICTURE),
        base64.urlsafe_b64encode(PICTURE).rstrip(b"="),
        base64.urlsafe_b64encode(PICTURE),
    ],
    ids=["in lines", "URL-safe and unpadded", "URL-safe"],
)
def test_base64_however_it_was_written_crosses_as_standard_base64(store, spelling, target):
    url = f"data:image/png;base64,{spelling.decode()}"
    store.append("t", user([{"type": "image_url", "image_url": {"url": url}}]))
    valid_context(store, target, max_tokens=2000)
    assert f'"{base64.b64encode(PICTURE).decode()}"' in store.context_json("t", target)


def test_explain_marks_an_attachment_in_a_result_that_does_not_cross(store):
    answer = result("anthropic", "a", [MEDIA["linked image"]["anthropic"]])
    answer["content"].append(text_block("anthropic", "Here."))
    store.append("t", [user("q"), *calls("anthropic", "a"), answer], "anthropic")
    reasons = {format: store.explain("t", format)[-1].reason for format in FORMATS}
    assert reasons == dict.fromkeys(FORMATS) | {"bedrock": "media_not_carried"}


@pytest.mark.parametrize("target", ["anthropic", "gemini", "bedrock"])
def test_an_example_reply_for_the_model_alone_does_not_begin_a_translated_context(store, target):
    store.append("t", assistant("Like this."), meta={"audience": "model"})
    store.append("t", user("q"))
    assert said(store.context("t", target))[:2] == [
        ("user", "(no text)"),
        ("assistant", "Like this."),
    ]
