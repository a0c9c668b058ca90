"""A TCP relay on loopback, as `ssh -L` provides. It can also stall and drop its connections."""

import contextlib
import socket
import socketserver
import threading
from urllib.parse import urlsplit

BUFFER_BYTES = 65536


class PortForwarder(socketserver.ThreadingTCPServer):
    """Forwards a free port to that of `target_url`. `url` is `target_url` through the forwarded port."""

    daemon_threads = True
    request_queue_size = 32

    def __init__(self, target_url):
        super().__init__(("127.0.0.1", 0), None)
        target = urlsplit(target_url)
        self.url = target._replace(netloc=f"localhost:{self.server_address[1]}").geturl()
        self._target_address = (target.hostname, target.port)
        self._is_dropping, self._resumed = False, threading.Event()
        self.resume()
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    def suspend(self):
        """Hold back all data, as if the server's process were stopped."""
        self._resumed.clear()

    def drop_connections(self):
        """Close each connection that carries data, as if the server had exited."""
        self._is_dropping = True

    def resume(self):
        self._is_dropping = False
        self._resumed.set()

    def finish_request(self, client, client_address):
        with socket.create_connection(self._target_address) as target:
            threading.Thread(target=self._copy_stream, args=[target, client], daemon=True).start()
            self._copy_stream(client, target)

    def server_close(self):
        self.resume()
        self.shutdown()
        super().server_close()

    def _copy_stream(self, source, destination):
        with contextlib.suppress(OSError):
            destination.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while (data := source.recv(BUFFER_BYTES)) and self._resumed.wait() and not self._is_dropping:
                destination.sendall(data)
        with contextlib.suppress(OSError):
            destination.shutdown(socket.SHUT_RDWR)
