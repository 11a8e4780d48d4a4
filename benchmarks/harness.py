"""Lets the benchmark's scripts use the workload and the clock that the peers' scripts use."""

import os
import sys
from pathlib import Path

SHARED = Path(os.environ.get("COVEY_SHARED", Path(__file__).resolve().parents[2] / "shared"))

if not (SHARED / "bench").is_dir():
    raise SystemExit(f"{SHARED}/bench is missing. Set COVEY_SHARED to the folder that holds it.")
writes_none, sys.dont_write_bytecode = sys.dont_write_bytecode, True  # the folder is not ours
sys.path.append(str(SHARED / "bench"))

import workload  # noqa: E402
from peer_harness import Clock  # noqa: E402

sys.dont_write_bytecode = writes_none

__all__ = ["SHARED", "Clock", "workload"]
