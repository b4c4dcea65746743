"""A command's way into and out of a mesh of processes."""

import os
import subprocess
import sys

import pytest

import compiler
from compiler.coordinator import join_processes
from tests.mesh.joining import environments

LEAVING = """
import os, socket, types
import jax
from compiler import coordinator

def report(moment):
    host, port = os.environ["JAX_COORDINATOR_ADDRESS"].split(":")
    with socket.socket() as probe:
        listening = probe.connect_ex((host, int(port))) == 0
    print(f"{moment}: joined={jax.distributed.is_initialized()} {listening=}")

coordinator.time = types.SimpleNamespace(sleep=lambda _: report("grace period"))
coordinator.join_processes()
report("working")
jax.distributed.shutdown()
report("afterwards")
"""


def test_the_coordinator_stops_a_while_after_its_last_process_has_left():
    alone = os.environ | environments(devices=1)[0] | {"JAX_NUM_PROCESSES": "1"}
    output = subprocess.check_output([sys.executable, "-c", LEAVING], env=alone, text=True, timeout=120)
    assert output.splitlines() == [
        "working: joined=True listening=True",
        "grace period: joined=False listening=True",
        "afterwards: joined=False listening=False",
    ]


def test_a_bad_number_of_processes_names_the_variables(monkeypatch):
    monkeypatch.setenv("JAX_COORDINATOR_ADDRESS", environments(devices=1)[0]["JAX_COORDINATOR_ADDRESS"])
    monkeypatch.setenv("JAX_NUM_PROCESSES", "two")
    with pytest.raises(compiler.CapabilityError, match=r"'two'.*JAX_NUM_PROCESSES"):
        join_processes()
