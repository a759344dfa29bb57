"""The programs of docs/example, as real processes on the loopback interface."""

import os
import re
import subprocess
import sys
import time
from contextlib import ExitStack

import httpx
import pytest

from tests.support.needs import CHECKOUT


@pytest.fixture
def start(dsn_as):
    """Starts one of the example's programs, and kills it after the test."""
    usual = dsn_as("turnlog_service")
    with ExitStack() as stack:

        def started(program, *arguments, dsn=usual, **streams):
            command = [sys.executable, CHECKOUT / "docs/example" / program, *arguments]
            env = os.environ | {"TURNLOG_DSN": dsn}
            process = stack.enter_context(subprocess.Popen(command, env=env, **streams))
            stack.callback(process.kill)
            return process

        yield started


@pytest.fixture
def serve(start, tmp_path):
    """Starts a service, and returns its process and a client."""
    with ExitStack() as stack:

        def serving(port=0, **where):
            log = tmp_path / "service.log"
            with log.open("w") as output:
                process = start(
                    "service.py", f"--port={port}", stdout=output, stderr=output, **where
                )
            while not (address := re.search(r"http://127\.0\.0\.1:\d+ ", log.read_text())):
                assert process.poll() is None, log.read_text()
                time.sleep(0.05)
            client = httpx.Client(base_url=address[0].strip(), timeout=60, trust_env=False)
            return process, stack.enter_context(client)

        yield serving


@pytest.fixture
def web(serve):
    return serve()[1]
