"""Snapshots: named, immutable, and never used unless asked for."""

import hashlib

import pytest

from tests.support.checks import (
    assert_both_views,
    chat,
    every_format,
    exchanges,
)
from tests.support.talk import said, system
from turnlog import InvalidInput, KeyConflict, NotFound


@every_format
def test_a_snapshot_keeps_the_context_and_its_hash_whatever_follows(store, format):
    store.append("t", system("é"))
    chat(store, 1, 2)
    context, text = store.context("t", format), store.context_json("t", format)
    taken = store.snapshot("t", "v1", format)
    assert (taken.name, taken.format, taken.seq, taken.events_behind) == ("v1", format, 6, 0)
    store.rewind("t", "1")
    chat(store, 3)
    for snapshot in (taken, store.load_snapshot("t", "v1")):
        assert snapshot.context == context
        assert snapshot.sha256 == hashlib.sha256(text.encode()).hexdigest()
    assert_both_views(store, exchanges(3))


def test_a_snapshot_takes_a_window(store):
    chat(store, 1, 2, 3)
    assert said(store.snapshot("t", "turns", last_turns=2).context) == exchanges(2, 3)
    assert said(store.snapshot("t", "bytes", max_bytes=100).context) == exchanges(3)


def test_a_name_can_be_retried_but_never_holds_another_context(store):
    chat(store, 1)
    assert store.snapshot("t", "v1") == store.snapshot("t", "v1")
    chat(store, 2)
    with pytest.raises(KeyConflict):
        store.snapshot("t", "v1")
    assert said(store.load_snapshot("t", "v1").context) == exchanges(1)


def test_with_no_name_the_latest_says_how_far_behind_it_is(store):
    for n, name in enumerate("za"):
        chat(store, n)
        store.snapshot("t", name)
    chat(store, 2, 3)
    store.complete("t")
    latest = store.load_snapshot("t")
    assert (latest.name, latest.events_behind, latest.turns_behind) == ("a", 5, 2)
    assert said(latest.context) == exchanges(0, 1)


@pytest.mark.parametrize(("task", "name"), [("t", "v2"), ("u", "v1"), ("u", None), ("v", None)])
def test_a_missing_snapshot_is_an_error_and_never_another_one(store, task, name):
    chat(store, 1)
    chat(store, 1, task_id="u")
    store.snapshot("t", "v1")
    with pytest.raises(NotFound):
        store.load_snapshot(task, name)


@pytest.mark.parametrize(
    ("task", "name", "error"), [("u", "v1", NotFound), ("t", "", InvalidInput)]
)
def test_a_snapshot_needs_a_task_and_a_name(store, task, name, error):
    chat(store, 1)
    with pytest.raises(error):
        store.snapshot(task, name)


def test_a_plain_insert_can_store_a_snapshot(store):
    chat(store, 1)
    store.append_event("t", "snapshot", {"name": "mine", "context": {"messages": [system("s")]}})
    assert store.load_snapshot("t", "mine").context == {"messages": [system("s")]}
