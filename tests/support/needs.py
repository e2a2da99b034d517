"""What a test needs of the machine. Without it the test is skipped, but in CI it fails."""

import os
import shutil
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SAMPLES = ROOT.parent / "shared" / "samples"


def lacking(what):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")


def need_program(name):
    found = shutil.which(name, path=os.environ["PATH"] + ":/usr/sbin")
    return found or lacking(f"{name}; `make test` installs it")


def need_path(path):
    return path if path.exists() else lacking(str(path))
