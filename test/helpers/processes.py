"""Runs `kod` as a subprocess, and polls it."""

import sys
import time

KOD_COMMAND = (sys.executable, "-m", "kod_proposals")
POLL_INTERVAL_S = 0.02
POLL_TIMEOUT_S = 300


def wait_while_running(process, condition):
    """Poll until `condition()` is true. Fail if `process` exits first; kill it and fail after `POLL_TIMEOUT_S`."""
    deadline_s = time.monotonic() + POLL_TIMEOUT_S
    while not condition():
        assert process.poll() is None, f"the process exited early with status {process.returncode}"
        if time.monotonic() > deadline_s:
            process.kill()
            raise TimeoutError(f"the condition is still false after {POLL_TIMEOUT_S} s")
        time.sleep(POLL_INTERVAL_S)
