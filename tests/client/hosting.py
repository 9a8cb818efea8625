"""A server in a thread, and a browser to look at it."""

import contextlib
import socket
import threading

import uvicorn

from warptune_service.api.app import create_app


@contextlib.contextmanager
def serving(service):
    """Yields the URL. The socket listens already, so an early request just waits."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        config = uvicorn.Config(create_app(service), log_level="warning", timeout_graceful_shutdown=1)
        server = uvicorn.Server(config)
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join()


def launch_chromium(playwright, path):
    quiet = [
        "--disable-gpu",
        "--disable-quic",
        "--disable-background-networking",
        "--disable-component-update",
    ]
    return playwright.chromium.launch(
        executable_path=path, args=[*quiet, "--disable-sync", "--no-proxy-server"]
    )
