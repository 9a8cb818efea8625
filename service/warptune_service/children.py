"""Child processes that end with their parent, however it dies."""

import json
import os
import subprocess
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any


def start_child(
    module: str, arguments: Sequence[str] = (), *, message: object = None, **options: Any
) -> subprocess.Popen[bytes]:
    """Run a module. Its standard input stays open for as long as this process lives.

    `message` is its first line of input, as JSON: unlike an argument, no other user can read it.
    """
    # -P keeps a user's own files from shadowing modules. In its own group, the child is
    # spared the terminal's Ctrl-C, so the parent can stop things in order.
    command = [sys.executable, "-P", "-m", module, *arguments]
    process = subprocess.Popen(command, stdin=subprocess.PIPE, process_group=0, **options)
    if message is not None:
        assert process.stdin
        process.stdin.write(json.dumps(message).encode() + b"\n")
        process.stdin.flush()
    return process


def stop_child(process: subprocess.Popen[bytes], grace_seconds: float) -> None:
    if process.stdin is None or process.stdin.closed:
        return
    try:
        process.communicate(timeout=grace_seconds)
    except subprocess.TimeoutExpired:
        process.kill()
        process.wait()


def exit_with_parent(leave: Callable[[], object]) -> None:
    """In a child: call `leave`, on another thread, once standard input closes."""

    def watch() -> None:
        while os.read(0, 4096):
            pass
        leave()

    threading.Thread(target=watch, name="parent", daemon=True).start()
