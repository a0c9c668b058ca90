"""A static file server on loopback, with options for the ways in which real servers differ."""

import contextlib
import http.server
import os
import re
import threading


class Handler(http.server.SimpleHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def send_head(self):
        server, path = self.server, self.translate_path(self.path)
        server.request_count += 1
        if server.error_statuses:
            return self.send_error(server.error_statuses.pop())
        if server.directory_status and os.path.isdir(path):
            return self.send_error(server.directory_status)
        match = re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers.get("Range", ""))
        if not (match and server.supports_ranges and os.path.isfile(path)):
            return super().send_head()
        with open(path, "rb") as file:
            file.seek(int(match[1]))
            data = file.read(int(match[2]) + 1 - int(match[1]))
        self.send_response(206 if data else 416)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)
        return None

    def copyfile(self, source, output):
        with contextlib.suppress(ConnectionError):
            super().copyfile(source, output)


@contextlib.contextmanager
def serve_directory(directory):
    """Yield a running server for `directory`. It sends Last-Modified, and no ETag."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), lambda *args: Handler(*args, directory=directory)) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.error_statuses, server.directory_status, server.supports_ranges = [], None, True
        server.request_count = 0
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
