"""Whether `claim` slows down beside work that is not due, and whether it is fair to tenants."""

from contextlib import ExitStack
from datetime import UTC, datetime, timedelta

import psycopg

import turnlog
from tests.bench.bulk import TASK_TABLES, copy_task
from tests.bench.timing import expect, medians, timed
from tests.support.checks import held
from tests.support.talk import assistant, user

TURN_SECONDS = 600
SPREAD = "UPDATE turnlog.{} SET tenant = 'tenant ' || abs(hashtext(task_id)::bigint) %% %s"


def _queue_up(database, count):
    with turnlog.Store(database.service) as store:
        store.submit("queued", user("Hi"))
    copy_task(database, "queued", count - 1)


def _put_off(database, count):
    """Half are postponed turns, and half scheduled ones. Each has a timer."""
    with turnlog.Store(database.service) as store:
        store.submit("postponed", user("Hi"))
        store.postpone(*held(store.claim("worker")), timedelta(days=1))
        store.wake("scheduled", "Follow up", datetime.now(UTC) + timedelta(days=1))
    for task in ("postponed", "scheduled"):
        copy_task(database, task, count // 2 - 1)


def _spread(database, tenants):
    """Share the tasks out among so many tenants, as a superuser with triggers off."""
    with psycopg.connect(database.superuser) as connection:
        connection.execute("SET session_replication_role = replica")
        for table, columns in connection.execute(TASK_TABLES).fetchall():
            if "tenant" in columns:
                connection.execute(SPREAD.format(table), [tenants])


def _worker(stack, database):
    database.settle()
    return turnlog.Store(stack.enter_context(psycopg.connect(database.service, autocommit=True)))


def _turn(store):
    """Claims a turn of any tenant and answers it. Returns the claim."""
    claim = store.claim("worker", TURN_SECONDS, any_tenant=True)
    _answer(store, claim)
    return claim


def _answer(store, claim):
    own = store.for_tenant(claim.tenant)
    own.proceed(*held(claim))
    own.append(claim.task_id, assistant("Hello"), attempt=claim.attempt)
    expect("the turn", own.proceed(*held(claim), done=True).reason, "completed")


async def claims(lab):
    waiting, tenants, rounds = lab.size(100_000, 4), lab.size(1000, 2), lab.rounds(300)
    with ExitStack() as stack:
        plain, put_off, shared = databases = [stack.enter_context(lab.database()) for _ in range(3)]
        _put_off(put_off, waiting)
        for database in databases:
            _queue_up(database, 10 * tenants + rounds)
        _spread(shared, tenants)
        workers = [_worker(stack, database) for database in (plain, put_off, shared)]

        async def sample(store, _):
            elapsed, claim = await timed(store.claim, "worker", TURN_SECONDS, any_tenant=True)
            expect("claims of the turn", claim.claims, 1)
            _answer(store, claim)
            return elapsed

        alone, beside, among = (await medians(workers, rounds, sample)).values()
    lab.report.compare(
        f"claim beside {waiting:,} postponed turns and timers", beside, "none", alone
    )
    lab.report.compare(f"claim among {tenants:,} tenants", among, "one tenant", alone)


async def fairness(lab):
    rounds = lab.rounds(100)
    backlog = lab.size(10_000, 4 * rounds)
    with ExitStack() as stack:
        empty, busy = (stack.enter_context(lab.database()) for _ in range(2))
        _queue_up(busy, backlog)
        workers = {database.name: _worker(stack, database) for database in (empty, busy)}

        def wait(store, task):
            while (claim := store.claim("worker", TURN_SECONDS, any_tenant=True)).task_id != task:
                _answer(store, claim)
            return claim

        async def sample(case, number):
            """The time from a quiet tenant's submit to its claim, or that of a whole turn."""
            if case == "turn":
                return (await timed(_turn, workers[busy.name]))[0]
            store, task = workers[case], f"quiet {number}"
            if case == busy.name:  # the worst moment: its tenant has just been served
                store.for_tenant("quiet").submit(f"before {task}", user("Hi"))
                _answer(store, wait(store, f"before {task}"))
            store.for_tenant("quiet").submit(task, user("Hi"))
            elapsed, claim = await timed(wait, store, task)
            _answer(store, claim)
            return elapsed

        cases = [empty.name, busy.name, "turn"]
        at_once, behind, turn = (await medians(cases, rounds, sample)).values()
    what = f"a quiet tenant's wait behind another's {backlog:,} turns"
    lab.report.compare(what, behind, "an empty queue and one turn's time", at_once + turn)
    lab.report.compare(what, behind, "an empty queue", at_once)
