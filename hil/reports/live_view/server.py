"""The live view's server process, which reads updates from stdin and streams them to pages.

It exits at the end of stdin, which also comes if the loop's process is killed.
"""

import base64
import json
import os
import pickle
import secrets
import signal
import sys
import webbrowser
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from importlib.util import find_spec
from pathlib import Path
from socketserver import ThreadingTCPServer
from threading import Condition, Event, Thread
from typing import Any

import numpy as np

from hil.reports.live_view.panels import MAX_WINDOW_S, PageUpdate
from hil_drivers.core.arrays import AnyArray

BROWSER_TIMEOUT_S = 5.0  # for the browser to load the page, before the run starts without it
FLUSH_TIMEOUT_S = 1.0  # for pages to accept the last update
WHITE_PERCENTILE, GAMMA = 99.8, 0.85
MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}
SECURITY_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; style-src 'self' 'unsafe-inline'; "
    "img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


class UpdateLog:
    """The newest state and the recent samples, as JSON. Each page reads at its own pace."""

    def __init__(self) -> None:
        self._changed, self._sequence, self._is_closed = Condition(), 0, False
        self._state: dict[str, tuple[int, str]] = {}  # by key: sequence number and JSON
        self._series: deque[tuple[int, float, str]] = deque()  # also with the run's time in s
        self._reader_count = 0

    def append_update(self, update: PageUpdate) -> None:
        """Store `update`, and discard the samples that no panel shows any longer."""
        time_s = update.state.get("status", {}).get("time_s", 0)
        state = {key: json.dumps(to_plain_data(value)) for key, value in update.state.items()}
        series = json.dumps(to_plain_data(update.series))
        with self._changed:
            self._sequence += 1
            self._state |= {key: (self._sequence, text) for key, text in state.items()}
            self._series.append((self._sequence, time_s, series))
            while self._series[0][1] < time_s - MAX_WINDOW_S:
                self._series.popleft()
            self._changed.notify_all()

    def iter_messages(self) -> Iterator[str]:
        """Yield all that has changed since the previous message, until the log is closed."""
        sent = 0
        with self._changed:
            self._reader_count += 1
        try:
            while True:
                with self._changed:
                    while self._sequence == sent:
                        if self._is_closed:
                            return
                        self._changed.wait()
                    state = [f'"{k}":{text}' for k, (i, text) in self._state.items() if i > sent]
                    series = [text for i, _, text in self._series if i > sent]
                    sent = self._sequence
                yield f'{{"state":{{{",".join(state)}}},"series":[{",".join(series)}]}}'
        finally:
            with self._changed:
                self._reader_count -= 1
                self._changed.notify_all()

    def close(self) -> None:
        """End every `iter_messages`, and wait up to `FLUSH_TIMEOUT_S` until they have ended."""
        with self._changed:
            self._is_closed = True
            self._changed.notify_all()
            self._changed.wait_for(lambda: not self._reader_count, FLUSH_TIMEOUT_S)


def to_plain_data(value: Any) -> Any:
    """Return `value` in JSON's types: rounded, with None for NaN, and with `pixels` encoded."""
    match value:
        case dict():
            return {
                key: _encode_image(item) if key == "pixels" else to_plain_data(item)
                for key, item in value.items()
            }
        case list() | tuple():
            return list(map(to_plain_data, value))
        case np.ndarray() | np.number() | float():
            numbers = np.asarray(value, float).round(3).astype(object)
            return np.where(np.isfinite(value), numbers, np.array(None)).tolist()
    return value


def _encode_image(image: AnyArray) -> dict[str, Any]:
    """Return the shape of `image`, and its magnitude as 8-bit grey levels in Base64."""
    magnitude = np.nan_to_num(np.abs(image * 1.0), posinf=0)
    grey = np.minimum(magnitude / (np.percentile(magnitude, WHITE_PERCENTILE) or 1), 1) ** GAMMA
    levels = (255 * grey).astype(np.uint8).tobytes()
    return {"shape": image.shape, "levels": base64.b64encode(levels).decode()}


class PageServer(ThreadingTCPServer):
    """Serves the page and `log` on a free loopback port, under a random path."""

    daemon_threads = True

    def __init__(self, log: UpdateLog) -> None:
        super().__init__(("127.0.0.1", 0), PageRequestHandler)
        self.log, self.token, self.has_page = log, secrets.token_urlsafe(16), Event()
        self.url = f"http://127.0.0.1:{self.server_address[1]}/{self.token}/"
        bokeh: Any = find_spec("bokeh")  # importing it would take a second
        scripts = Path(bokeh.origin).parent / "server" / "static" / "js"
        static = Path(__file__).parent / "static"
        paths = *static.iterdir(), scripts / "bokeh.min.js", scripts / "bokeh-api.min.js"
        self.files = {"": static / "index.html"} | {path.name: path for path in paths}

    def handle_error(self, request: Any, client_address: Any) -> None:
        """Report an error in handling `request` of `client_address`, unless the page closed."""
        if not isinstance(sys.exception(), OSError):
            super().handle_error(request, client_address)


class PageRequestHandler(BaseHTTPRequestHandler):
    """Answers GET requests that have the server's token. It has no other method."""

    server: PageServer
    disable_nagle_algorithm = True

    def do_GET(self) -> None:
        """Send a file, or the stream of updates."""
        token, _, name = self.path.removeprefix("/").partition("/")
        # Another site can make its own name resolve to this address. A tunnel may change the port.
        is_local = self.headers.get("Host", "").partition(":")[0] in ("127.0.0.1", "localhost")
        if not (is_local and secrets.compare_digest(token.encode(), self.server.token.encode())):
            self.send_error(HTTPStatus.FORBIDDEN, explain="Open the address that hil printed")
        elif name == "updates":
            self._send_headers("text/event-stream")
            self.server.has_page.set()
            for message in self.server.log.iter_messages():
                self.wfile.write(f"data: {message}\n\n".encode())
        elif path := self.server.files.get(name):
            self._send_headers(MEDIA_TYPES[path.suffix])
            self.wfile.write(path.read_bytes())
        else:
            self.send_error(HTTPStatus.NOT_FOUND)

    def log_message(self, format: str, *arguments: Any) -> None:
        """Discard the log line `format` with `arguments`, since stderr is the user's terminal."""

    def _send_headers(self, media_type: str) -> None:
        self.send_response(HTTPStatus.OK)
        self.send_header("Content-Type", f"{media_type}; charset=utf-8")
        for name, value in SECURITY_HEADERS.items():
            self.send_header(name, value)
        self.end_headers()


def _serve_page(open_browser: bool) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Windows sends Ctrl-C to the whole console
    # A browser must not inherit the pipes, or it would keep them open.
    input_fd, output_fd, null_fd = os.dup(0), os.dup(1), os.open(os.devnull, os.O_RDWR)
    for descriptor in (0, 1):
        os.dup2(null_fd, descriptor)
    server = PageServer(log := UpdateLog())
    Thread(target=server.serve_forever, daemon=True).start()

    def open_page() -> None:
        if not (open_browser and webbrowser.open(server.url)):  # some browsers block this call
            server.has_page.set()

    with suppress(EOFError, OSError, pickle.UnpicklingError), os.fdopen(input_fd, "rb") as updates:
        os.write(output_fd, f"{server.url}\n".encode())
        Thread(target=open_page, daemon=True).start()
        server.has_page.wait(BROWSER_TIMEOUT_S)
        os.write(output_fd, b"\n")
        while True:
            log.append_update(pickle.load(updates))
    log.close()


if __name__ == "__main__":
    _serve_page(sys.argv[1] == "1")
    os._exit(0)  # threads may still be writing to a page that does not read
