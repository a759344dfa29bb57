"""Every test gets an empty database that a non-superuser migrated.

With TURNLOG_TEST_CITUS, a superuser's DSN of a coordinator, it gets a distributed one.
"""

import gc
import os
import random
import shlex
import sys
import tempfile
from collections import defaultdict
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pytest
from pytest_postgresql import factories

from tests.support.cluster import CITUS_DSN, OWNER, install_template, login_for, running_cluster
from tests.support.databases import Databases
from tests.support.needs import SHARED, require
from turnlog.local import LocalServer, find_binaries

pytest_plugins = ["tests.support.browser"]

if CITUS_DSN:

    @pytest.fixture(scope="session")
    def template():
        """Citus cannot clone a database, so the name only asks for one with the schema."""
        return SimpleNamespace(template_dbname="turnlog")
else:
    template = factories.postgresql_noproc(
        dbname="turnlog", depends_on="cluster", load=[install_template]
    )


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="one case of each test that is not slow")
    parser.addoption("--sample-sweeps", action="store_true", help="of each sweep, only its sample")


def pytest_configure(config):
    """Nothing else in the developer's environment may lead a test to one of their servers."""
    config.addinivalue_line("markers", "not_on_citus(reason): cannot apply to a Citus cluster")
    config.addinivalue_line("markers", "tampers: may leave a database that `verify` rejects")
    config.addinivalue_line("markers", "fresh_database: needs files and sessions never used")
    config.addinivalue_line("markers", "slow: left out of `make quick`")
    config.addinivalue_line("markers", "sweep(sample=0): `make test` runs only that many cases")
    config.addinivalue_line("markers", "seeded: depends on TURNLOG_SEED, so `make fuzz` runs it")
    for name in list(os.environ):
        if name.startswith("PG") or name == "TURNLOG_DSN":
            del os.environ[name]
    # In the environment, so that xdist's workers get the same one.
    os.environ.setdefault("TURNLOG_SEED", "1")


def pytest_terminal_summary(terminalreporter):
    terminalreporter.write_line(f"TURNLOG_SEED={os.environ['TURNLOG_SEED']}")
    names = [f"TURNLOG_{name}" for name in ("SEED", "EXAMPLES", "POSTGRES")]
    settings = [f"{name}={shlex.quote(os.environ[name])}" for name in names if name in os.environ]
    for outcome in ("failed", "error"):
        for report in terminalreporter.getreports(outcome):
            if report.when != "collect" and "seeded" in report.keywords:
                command = shlex.join([sys.executable, "-m", "pytest", report.nodeid])
                terminalreporter.write_line(f"To repeat: {' '.join(settings)} {command}")


def sampled(items, how_many):
    """Of each test's cases, `how_many(test)`. The choice is the same whatever else is collected."""
    cases, chosen = defaultdict(list), set()
    for item in items:
        cases[item.path, item.originalname].append(item)
    for (_, name), all_cases in cases.items():
        chance = random.Random(os.environ["TURNLOG_SEED"] + name)
        chosen.update(chance.sample(all_cases, min(len(all_cases), how_many(all_cases[0]))))
    return [item for item in items if item in chosen]


def cases_in_quick(test):
    return 0 if test.get_closest_marker("slow") or test.get_closest_marker("sweep") else 1


def cases_in_sample(test):
    sweep = test.get_closest_marker("sweep")
    return sweep.kwargs.get("sample", 0) if sweep else sys.maxsize


def pytest_collection_modifyitems(config, items):
    if config.getoption("quick"):
        items[:] = sampled(items, cases_in_quick)
    elif config.getoption("sample_sweeps"):
        items[:] = sampled(items, cases_in_sample)
    for item in items:
        if CITUS_DSN and (marker := item.get_closest_marker("not_on_citus")):
            item.add_marker(pytest.mark.skip(f"not on Citus: {marker.args[0]}"))


def pytest_collection_finish():
    """The SDKs that are now imported stay for good, so the garbage collector may pass them by."""
    gc.freeze()


@pytest.fixture(scope="session")
def anyio_backend():
    return "asyncio"


@pytest.fixture(scope="session")
def shared():
    require(SHARED.is_dir(), "../shared, which holds the outside test data, is absent")
    return SHARED


@pytest.fixture(scope="session")
def pg_bin():
    """The directory of psql, pg_dump and the rest, in the test server's version."""
    return find_binaries()


@pytest.fixture(scope="session")
def cluster(pg_bin):
    with running_cluster(pg_bin) as running:
        yield running


@pytest.fixture(scope="session")
def databases(cluster, template):
    with closing(Databases(cluster, template.template_dbname)) as lender:
        yield lender


@pytest.fixture
def dbname(request, cluster, databases):
    if CITUS_DSN:
        lent = cluster.database(databases.template)
    elif request.node.get_closest_marker("fresh_database"):
        lent = databases.fresh()
    else:
        lent = databases.emptied()
    with lent as name:
        yield name


@pytest.fixture(autouse=True)
def projections_match_the_log(request):
    """A test that has a database must leave `verify` clean, unless it is marked `tampers`."""
    if "dbname" not in request.fixturenames or request.node.get_closest_marker("tampers"):
        yield
        return
    databases, dsn = request.getfixturevalue("databases"), request.getfixturevalue("dsn")
    yield
    assert databases.differences(dsn) == []


@pytest.fixture
def dsn(cluster, dbname):
    """This test's database, as its owner."""
    return cluster.dsn(dbname, OWNER)


@pytest.fixture
def superuser_dsn(cluster, dbname):
    """This test's database, as a superuser."""
    return cluster.dsn(dbname)


@pytest.fixture
def dsn_as(cluster, dbname):
    """This test's database, as a login that has only the given role."""
    return lambda role: cluster.dsn(dbname, login_for(role))


@pytest.fixture
def empty_dsn(cluster):
    """Another database, without the schema, as its owner."""
    with cluster.database() as name:
        yield cluster.dsn(name, OWNER)


@pytest.fixture
def db(databases, dsn):
    with databases.connection(dsn) as connection:
        yield connection


@pytest.fixture
def store(databases, dsn_as):
    with databases.store(dsn_as("turnlog_service")) as opened:
        yield opened


@pytest.fixture
def admin(databases, dsn_as):
    with databases.store(dsn_as("turnlog_admin")) as opened:
        yield opened


@pytest.fixture
def private_home(monkeypatch):
    """An empty TURNLOG_HOME, whose server is stopped afterwards.

    Not under `tmp_path`: when root runs the tests, the server's account cannot enter that.
    """
    with tempfile.TemporaryDirectory(prefix="turnlog-") as directory:
        monkeypatch.setenv("TURNLOG_HOME", directory)
        yield Path(directory)
        LocalServer(Path(directory)).stop("immediate")
