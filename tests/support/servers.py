"""Servers on loopback that keep what they are sent."""

import http.server
import socketserver
import threading
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace


@contextmanager
def servers(files=()):
    """Gives the `url` of an HTTP server that has these files, the addresses `tcp` and `udp`, and what they `got`.

    Requests for one of the files are counted in `reads` instead.
    """
    found, files = SimpleNamespace(got=[], reads=[]), dict(files)

    class Web(http.server.BaseHTTPRequestHandler):
        protocol_version, wbufsize = "HTTP/1.1", -1

        def answer(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            found.reads.append(self.path) if self.path in files else found.got.append((self.command, self.path, body))
            content = files.get(self.path, b"{}")
            self.send_response(200)
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content)

        do_GET = do_POST = do_PUT = answer

        def log_message(self, *args):
            pass

    class Stream(socketserver.StreamRequestHandler):
        def handle(self):
            found.got.append(("TCP", "", self.rfile.read()))

    class Datagram(socketserver.BaseRequestHandler):
        def handle(self):
            found.got.append(("UDP", "", self.request[0]))

    kinds = (
        (http.server.ThreadingHTTPServer, Web),
        (socketserver.ThreadingTCPServer, Stream),
        (socketserver.UDPServer, Datagram),
    )
    with ExitStack() as stack:
        started = [stack.enter_context(kind(("127.0.0.1", 0), handler)) for kind, handler in kinds]
        for server in started:
            threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
            stack.callback(server.shutdown)
        web, found.tcp, found.udp = (server.server_address for server in started)
        found.url = f"http://127.0.0.1:{web[1]}"
        yield found
