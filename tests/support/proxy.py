"""A proxy on loopback that makes an HTTP server far away, or unreliable."""

import socket
import threading
import time
from contextlib import contextmanager, suppress

_LEAST_DROPPED_BYTES = 2000  # Shorter answers are headers and listings.


class Proxy:
    """Holds back each request that reads for `delay_seconds`, and cuts off the next `drops` long answers midway.

    It holds back only the requests that contain `delayed`. `most_held` is the most that it has held at once.
    """

    def __init__(self, server_port, delay_seconds=0):
        self.delay_seconds, self.drops, self.n_requests = delay_seconds, 0, 0
        self.delayed, self.most_held, self._held = b"", 0, set()
        self._server_port = server_port
        self.listener = socket.create_server(("127.0.0.1", 0), backlog=1024)
        self.endpoint = f"http://127.0.0.1:{self.listener.getsockname()[1]}"

    def serve(self):
        with suppress(OSError):
            while True:
                client, _ = self.listener.accept()
                server = socket.create_connection(("127.0.0.1", self._server_port))
                for end in (client, server):
                    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
                threading.Thread(target=self._pass_requests, args=(client, server), daemon=True).start()
                threading.Thread(target=self._pass_answers, args=(server, client), daemon=True).start()

    def _pass_requests(self, client, server):
        with suppress(OSError):
            while data := client.recv(2**20):
                if data.startswith((b"GET ", b"HEAD ")):
                    self.n_requests += 1
                    if self.delayed in data:
                        self._hold(client)
                server.sendall(data)
        with suppress(OSError):
            server.shutdown(socket.SHUT_RDWR)

    def _hold(self, client):
        self._held.add(client)
        self.most_held = max(len(self._held), self.most_held)
        time.sleep(self.delay_seconds)
        self._held.remove(client)

    def _pass_answers(self, server, client):
        memory = memoryview(bytearray(2**20))
        with server, client, suppress(OSError):
            while size := server.recv_into(memory):
                if self.drops > 0 and size > _LEAST_DROPPED_BYTES:
                    self.drops -= 1
                    client.sendall(memory[: size // 2])
                    break
                client.sendall(memory[:size])
            client.shutdown(socket.SHUT_RDWR)


@contextmanager
def proxy_to(endpoint, delay_seconds=0):
    proxy = Proxy(int(endpoint.rpartition(":")[2]), delay_seconds)
    threading.Thread(target=proxy.serve, daemon=True).start()
    with proxy.listener:
        try:
            yield proxy
        finally:
            proxy.listener.shutdown(socket.SHUT_RDWR)
