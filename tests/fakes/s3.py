"""S3 on loopback: a real server, SeaweedFS, and a look-alike with a narrow policy."""

import json
import os
import shutil
import signal
import socket
import subprocess
import threading
from contextlib import ExitStack, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

KEY, SECRET = "our-access-key", "our-very-secret-key"
_PORTS = ("master.port", "volume.port", "filer.port", "s3.port")


def _free_ports(count):
    with ExitStack() as stack:
        sockets = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [each.getsockname()[1] for each in sockets]


@contextmanager
def s3_server(folder):
    """Start the server, and yield the variables that lead a client to it and nowhere else."""
    identity = {
        "name": "tests",
        "credentials": [{"accessKey": KEY, "secretKey": SECRET}],
        "actions": ["Admin", "Read", "Write", "List"],
    }
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    names = [*_PORTS, *(f"{name}.grpc" for name in _PORTS)]
    ports = dict(zip(names, _free_ports(len(names)), strict=True))
    command = [
        *(shutil.which("weed"), "server", "-s3", f"-dir={folder}", "-s3.config=s3.json"),
        *("-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false", "-master.peers=none"),
        *("-master.volumeSizeLimitMB=16", "-volume.max=100", "-s3.port.iceberg=0"),
        *(f"-{name}={port}" for name, port in ports.items()),
    ]
    with (
        open(folder / "log", "w") as log,
        subprocess.Popen(command, cwd=folder, stdout=log, stderr=log) as server,
    ):
        try:
            yield _variables(ports["s3.port"])
        finally:
            server.send_signal(signal.SIGKILL)


@contextmanager
def prefix_only_server(bucket, prefix):
    """Answer as S3 answers a role that may use only a prefix, and so may not ask for the bucket.

    Yield the variables for a client, and a list of the methods that were refused.
    """
    files, refused = {}, []

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"

        def do_GET(self):
            url = urlsplit(self.path)
            key = url.path.removeprefix(f"/{bucket}").lstrip("/")
            listed = dict(parse_qsl(url.query)).get("prefix", "")
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            if not (key or listed).startswith(prefix):
                refused.append(self.command)
                self.answer(403, b"<Error><Code>AccessDenied</Code></Error>")
            elif not key:
                rows = "".join(
                    f"<Contents><Key>{name}</Key><Size>{len(data)}</Size></Contents>"
                    for name, data in files.items()
                    if name.startswith(listed)
                )
                self.answer(200, f"<ListBucketResult>{rows}</ListBucketResult>".encode())
            elif self.command == "PUT":
                files[key] = body
                self.answer(200, b"")
            elif key in files:
                self.answer(200, files[key])
            else:
                self.answer(404, b"<Error><Code>NoSuchKey</Code></Error>")

        def do_HEAD(self):
            self.do_GET()

        def do_PUT(self):
            self.do_GET()

        def answer(self, status, body):
            self.send_response(status)
            self.send_header("Content-Length", len(body))
            self.send_header("ETag", '"tag"')
            self.end_headers()
            if self.command != "HEAD":
                self.wfile.write(body)

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        plain_bodies = {"AWS_REQUEST_CHECKSUM_CALCULATION": "when_required"}
        yield _variables(server.server_port) | plain_bodies, refused
        server.shutdown()


def _variables(port):
    return {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ACCESS_KEY_ID": KEY,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": os.devnull,
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "NO_PROXY": "127.0.0.1",
    }
