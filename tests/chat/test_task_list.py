"""The conversation list is exactly ordered, filters on its details, and pages by an index."""

import os
import random
from datetime import UTC, datetime, timedelta

import psycopg
import pytest

from tests.support.rows import rows_read
from tests.support.talk import assistant, system, user
from turnlog import ALL, InvalidInput, Store

START = datetime(2026, 1, 1, tzinfo=UTC)


def listed(store, *owner, **options):
    return [task.task_id for task in store.tasks(*owner, **options)]


@pytest.mark.seeded
@pytest.mark.parametrize("seed", range(3))
def test_pages_are_in_the_order_of_what_was_last_said(store, seed):
    chance, now, said = random.Random(f"{os.environ['TURNLOG_SEED']} {seed}"), START, {}
    for _ in range(200):
        now += timedelta(seconds=chance.choice([0, 0, 0.001, 0.3, 2, 20, -1, -15]))
        task = f"t{chance.randrange(25)}"
        if task not in said:
            store.describe(task, owner="ann")
        said[task] = store.append(task, user("q"), created_at=now) and now
        store.append(task, system("not said"))
    expected = sorted(said, key=lambda task: (said[task], task), reverse=True)
    for owner, size in ((ALL, 1), ("ann", 4), (ALL, None)):
        paged = []
        while page := store.tasks(owner, before=paged[-1] if paged else None, max_rows=size):
            paged += page
        assert [task.task_id for task in paged] == expected


def test_details_filter_the_list_and_a_missing_one_is_false(store):
    for task, details in {
        "plain": {},
        "archived": {"archived": True},
        "restored": {"archived": False, "folder": "work"},
        "pinned": {"pinned": True, "folder": "work"},
    }.items():
        store.describe(task, owner="ann", **details)
    assert listed(store, "ann", details={"archived": False}) == ["pinned", "restored", "plain"]
    assert listed(store, details={"archived": True}, max_rows=1) == ["archived"]
    assert listed(store, details={"folder": "work", "pinned": None}) == ["restored"]
    with pytest.raises(InvalidInput):
        store.tasks(details=["archived"])


def test_a_task_keeps_its_place_when_its_last_delta_is_pruned(admin):
    admin.append("t", user("q"), created_at=START)
    admin.append("u", user("q"), created_at=START + timedelta(hours=1))
    admin.delta("t", "")
    admin.complete("t")
    admin.prune()
    first, second = admin.tasks()
    assert admin.tasks(before=first, max_rows=1) == [second]


@pytest.mark.not_on_citus("reads one node's statistics")
@pytest.mark.parametrize("owner", [ALL, "ann"])
def test_a_page_reads_only_its_own_tasks(store, dsn_as, owner):
    for number in range(400):
        store.describe(f"t{number}", owner="bob" if number % 40 else "ann")
        store.append(f"t{number}", user("q"), created_at=START + timedelta(seconds=number / 10))
    middle = store.tasks()[200]
    with psycopg.connect(dsn_as("turnlog_service")) as connection:

        def page(before):
            assert len(Store(connection).tasks(owner, before=before, max_rows=3)) == 3

        assert rows_read(connection, lambda: page(None)) < 100
        assert rows_read(connection, lambda: page(middle)) < 100


def test_a_busy_task_seldom_moves_in_the_index(store, db):
    spans = set()
    for second in range(300):
        store.append("t", assistant("a"), created_at=START + timedelta(seconds=second))
        spans.add(db.execute("SELECT active::text FROM turnlog.task_heads").fetchone())
    assert len(spans) <= 8
