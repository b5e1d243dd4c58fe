"""A server on loopback, in a thread of this process."""

import contextlib
import http.server
import threading
from collections.abc import Iterator


@contextlib.contextmanager
def in_background(server: http.server.HTTPServer) -> Iterator[str]:
    """Gives its host and port, and closes it afterwards."""
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    with server:
        try:
            yield f"127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
