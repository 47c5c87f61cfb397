"""Imports a script of examples/ as a module, and asks transformers what it should give."""

import importlib
import os
import subprocess
import sys
from pathlib import Path

# The scripts import the modules beside them.
sys.path.append(str(Path(__file__).parents[2] / "examples"))


def example(name):
    return importlib.import_module(name)


def with_transformers(script, *arguments):
    """Runs a script of this folder in the exporters' environment, and gives what it prints."""
    environment = {key: value for key, value in os.environ.items() if key != "LD_LIBRARY_PATH"}
    command = [Path(sys.prefix, "exporters/bin/python"), "-I", Path(__file__).with_name(script)]
    return subprocess.check_output([*command, *arguments], env=environment, text=True)
