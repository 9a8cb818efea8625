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


@contextlib.contextmanager
def watched(browser, url, **options):
    """A page that fails the test if a script throws, breaks the content policy, or asks another host."""
    from playwright.sync_api import expect

    faults = []
    expect.set_options(timeout=60_000)
    with browser.new_context(base_url=url, **options) as context:
        page = context.new_page()
        page.on("pageerror", faults.append)
        page.on("console", lambda line: "Security Policy" in line.text and faults.append(line.text))
        page.on("request", lambda request: request.url.startswith(url) or faults.append(request.url))
        yield page
    assert not faults


def submit(page, **fields):
    for name, text in fields.items():
        page.locator(f"[name={name}]:enabled").fill(text)
    page.get_by_role("button", name="Tune").click()
