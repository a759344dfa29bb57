"""What a test needs from the machine: optional on a laptop, required in CI."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).resolve().parents[2]
SHARED = CHECKOUT.parent / "shared"


def require(present, reason):
    if present:
        return
    if os.environ.get("CI"):
        pytest.fail(f"{reason}, and CI requires it")
    pytest.skip(reason)


def npm_install(directory, *packages):
    require(shutil.which("node") and shutil.which("npm"), "Node.js with npm is not installed")
    install = ["npm", "install", "--prefix", directory, "--ignore-scripts", "--no-audit", *packages]
    installed = subprocess.run(install, capture_output=True, text=True)
    require(installed.returncode == 0, f"npm could not install {packages}: {installed.stderr}")
