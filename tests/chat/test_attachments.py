"""A service fetches the bytes of what a message holds inline, while the user can see it."""

import base64

import pytest

from tests.support.talk import user
from turnlog import Attachment, InvalidInput, NotFound

PNG = b"\x89PNG\r\n\x1a\n" + bytes(range(256))
ENCODED = base64.b64encode(PNG).decode()


def image(url):
    return {"type": "image_url", "image_url": {"url": url}}


INLINE = image(f"data:image/png;base64,{ENCODED}")
BLOCKS = {
    "openai_chat": INLINE,
    "openai_responses": {"type": "input_image", "image_url": f"data:image/png;base64,{ENCODED}"},
    "anthropic": {
        "type": "image",
        "source": {"type": "base64", "media_type": "image/png", "data": ENCODED},
    },
    "bedrock": {"image": {"format": "png", "source": {"bytes": ENCODED}}},
    "gemini": {
        "inline_data": {"mime_type": "image/png", "data": base64.urlsafe_b64encode(PNG).decode()}
    },
}


def handles(store, task="t"):
    return [entry.get("handle") for entry in store.messages(task)[-1].attachments]


@pytest.mark.parametrize("format", BLOCKS)
def test_the_bytes_come_back_as_they_were_sent(store, format):
    content = {"parts" if format == "gemini" else "content": [BLOCKS[format]]}
    store.append("t", {"role": "user", **content}, format)
    assert store.attachment("t", *handles(store)) == Attachment(None, "image/png", PNG)


def test_each_inline_attachment_has_its_own_handle_and_a_link_has_none(store):
    file = {"type": "file", "file": {"filename": "a.txt", "file_data": "data:text/plain,a%20b"}}
    store.append("t", user([image("https://example.com/a.png"), INLINE, file]))
    store.fork("t", "copy")
    for task in ("t", "copy"):
        link, first, second = handles(store, task)
        assert (link, store.attachment(task, first).content) == (None, PNG)
        assert store.attachment(task, second) == Attachment("a.txt", "text/plain", b"a b")


@pytest.mark.parametrize("how", ["retract", "redact", "rewind", "delete", "erase", "tenant"])
def test_what_is_hidden_or_anothers_is_not_found(admin, how):
    admin.append("t", user([INLINE]), turn_id="1")
    (handle,) = handles(admin)
    if how == "tenant":
        admin = admin.for_tenant("acme")
    else:
        getattr(admin, how)("t", *{"retract": [1], "redact": [1], "rewind": ["1"]}.get(how, []))
    with pytest.raises(NotFound):
        admin.attachment("t", handle)


def test_the_gate_applies(store, db):
    db.execute("INSERT INTO turnlog.allowed_types VALUES ('drawing')")
    store.append("t", user("q"))
    reply = {"role": "model", "parts": [BLOCKS["gemini"]]}
    store.append("t", reply, "gemini", meta={"message_type": "drawing"})
    (handle,) = handles(store)
    assert store.attachment("t", handle).content == PNG
    db.execute("DELETE FROM turnlog.allowed_types")
    with pytest.raises(NotFound):
        store.attachment("t", handle)


def test_a_wrong_handle_and_broken_bytes_are_told_apart(store):
    store.append("t", user([image("data:image/png;base64,AAAAA")]))
    for handle in ("", "1", "1.2", "2.1", "1.99999999999"):
        with pytest.raises(NotFound):
            store.attachment("t", handle)
    with pytest.raises(InvalidInput, match="base64"):
        store.attachment("t", *handles(store))
