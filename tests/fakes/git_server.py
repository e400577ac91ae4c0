"""Serve a real git repository over HTTP on loopback, to those who know a password."""

import os
import subprocess
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@contextmanager
def git_server(repository, authorization, faults=()):
    """Yield the repository's URL. A request without that Authorization header is refused.

    ``faults`` is a list of texts. The next request whose path holds the first one gets a 502.
    """

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            if self.headers.get_all("Authorization") != [authorization]:
                self.send_error(403)
                return
            if faults and faults[0] in self.path:
                faults.pop(0)
                self.send_error(502)
                return
            path, _, query = self.path.partition("?")
            environ = os.environ | {
                "GIT_PROJECT_ROOT": str(repository.parent),
                "GIT_HTTP_EXPORT_ALL": "1",
                "GIT_PROTOCOL": self.headers.get("Git-Protocol", ""),
                "HTTP_CONTENT_ENCODING": self.headers.get("Content-Encoding", ""),
                "CONTENT_TYPE": self.headers.get("Content-Type", ""),
                "REQUEST_METHOD": self.command,
                "REMOTE_USER": "bot",
                "PATH_INFO": path,
                "QUERY_STRING": query,
            }
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            reply = subprocess.check_output(["git", "http-backend"], input=body, env=environ)
            self.wfile.write(b"HTTP/1.0 200 OK\r\n" + reply)

        def do_POST(self):
            self.do_GET()

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/{repository.name}"
        server.shutdown()
