"""A child process that runs functions, so that their Python does not hold up a server's requests."""

import os
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from multiprocessing.connection import Connection
from typing import ParamSpec, TypeVar

from warptune_schemas.errors import HostFaultError
from warptune_service.children import exit_with_parent, start_child
from warptune_service.memory import return_freed_memory

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


class Sidecar:
    """Starts at the first call, and again if it has died. Functions must be safe to repeat.

    Unless it is `lasting`, it ends after each call, and so gives back all that the call has loaded.
    """

    def __init__(self, *, lasting: bool, niceness: int = 0) -> None:
        self._lasting, self._niceness = lasting, niceness
        self._lock = threading.Lock()
        self._child: tuple[subprocess.Popen[bytes], Connection] | None = None
        self._closed = False

    def call(
        self, function: Callable[Arguments, Result], *args: Arguments.args, **kwargs: Arguments.kwargs
    ) -> Result:
        with self._lock:
            for _ in range(2):
                if self._closed:
                    break
                self._child = self._child or self._start()
                try:
                    self._child[1].send((function, args, kwargs))
                    error, result = self._child[1].recv()
                except (EOFError, OSError):
                    self._reap()
                    continue
                if not self._lasting:
                    self._reap()
                if error:
                    raise error
                return result  # type: ignore[no-any-return]
        raise HostFaultError("a child process of the server was killed; is the host short of memory?")

    def close(self) -> None:
        self._closed = True
        if child := self._child:
            child[0].kill()
        with self._lock:
            self._reap()

    def _start(self) -> tuple[subprocess.Popen[bytes], Connection]:
        ours, theirs = socket.socketpair()
        with theirs:
            arguments = [str(theirs.fileno()), str(self._niceness)]
            process = start_child(__name__, arguments, pass_fds=[theirs.fileno()])
        return process, Connection(ours.detach())

    def _reap(self) -> None:
        if self._child:
            (process, connection), self._child = self._child, None
            connection.close()
            process.kill()
            process.communicate()


def _main() -> None:
    return_freed_memory()
    exit_with_parent(lambda: os._exit(0))
    connection = Connection(int(sys.argv[1]))
    os.nice(int(sys.argv[2]))
    while True:
        try:
            function, args, kwargs = connection.recv()
        except EOFError:
            return
        try:
            answer = None, function(*args, **kwargs)
        except Exception as error:
            answer = error, None  # type: ignore[assignment]
        connection.send(answer)


if __name__ == "__main__":
    _main()
