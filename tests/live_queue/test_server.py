"""The connection to a real server: passwords, TLS, and servers that do not answer."""

import shutil
import signal
import socket
import subprocess
import sys
import threading

import pytest

from pytest_gpushard.live_queue import server
from pytest_gpushard.live_queue.server import QueueError, Request, Server
from tests.fakes.valkey import ValkeyServer
from tests.live_queue.test_choice import layout_of

PASSWORD, IN_URL = "very/s3cret@word", "very%2Fs3cret%40word"


@pytest.fixture
def secure(tmp_path):
    """A server with a password, and a certificate for 127.0.0.1 that it has signed itself."""
    if not shutil.which("openssl"):
        pytest.skip("needs the openssl command")
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    command = ["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=ours"]
    command += ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate]
    subprocess.run(command, check=True, capture_output=True)
    options = ["--tls-cert-file", certificate, "--tls-key-file", key, "--tls-auth-clients", "no"]
    with ValkeyServer(tmp_path, *options, "--requirepass", PASSWORD, tls=True) as running:
        yield f"rediss://:{IN_URL}@127.0.0.1:{running.port}?ssl_ca_certs={certificate}"


def test_tls_works_with_a_password_that_goes_nowhere(suite, gpushard, secure, monkeypatch):
    suite.write("test_a.py", "def test(): pass")
    result = suite.run("--shard=1/1", "-v", "--gpushard-queue", secure)
    result.assert_outcomes(passed=1)
    wrong = suite.run("--shard=1/1", f"--gpushard-queue={secure.replace('very', 'not')}")
    assert (wrong.ret, "invalid username-password" in wrong.stderr.str()) == (4, True)
    malformed = suite.run("--shard=1/1", f"--gpushard-queue={secure.replace(IN_URL, PASSWORD)}")
    assert (malformed.ret, "in the form %2F" in malformed.stderr.str()) == (4, True)
    monkeypatch.setenv("GPUSHARD_QUEUE", secure)
    suite.write("test_b.py", "import os\ndef test(): raise OSError(dict(os.environ))")
    failed = suite.run("--shard=1/1", "test_b.py")
    failed.assert_outcomes(failed=1)

    texts = [each.stdout.str() + each.stderr.str() for each in (result, wrong, malformed, failed)]
    texts += [gpushard("doctor").output, gpushard("merge").output]
    texts += [path.read_text() for path in suite.receipt_paths()]
    assert [text for text in texts if "s3cret" in text] == []


@pytest.mark.parametrize(("old", "new"), [("127.0.0.1", "localhost"), ("ca_certs", "ca_path")])
def test_a_certificate_that_does_not_fit_is_refused(secure, old, new):
    with pytest.raises(QueueError, match="certificate verify failed"):
        Server(secure.replace(old, new))


def test_a_server_that_cannot_be_reached_stops_the_run_before_collection(suite):
    pytest.importorskip("valkey")
    suite.write("test_a.py", "open('collected', 'w')")
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        result = suite.run("--shard=1/2", f"--gpushard-queue=redis://{address}")
    assert (result.ret, (suite.path / "collected").exists()) == (4, False)
    assert f"cannot use the queue at {address}" in result.stderr.str()


@pytest.mark.parametrize(
    "end", ["?password=s3cret", "?decode_responses=True", ":s3cret", "/0#s3cret", "[1.2.3.4]"]
)
def test_a_url_that_would_leak_or_break_is_refused_unseen(suite, end):
    result = suite.run("--shard=1/2", f"--gpushard-queue=redis://127.0.0.1{end}")
    assert result.ret == 4
    assert "must look like redis://" in result.stderr.str()
    assert "s3cret" not in result.stderr.str()


def test_a_missing_client_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "valkey", None)
    with pytest.raises(QueueError, match=r"pytest-gpushard\[queue\]"):
        Server("redis://127.0.0.1:1")


def test_a_frozen_server_gives_an_error_and_a_short_outage_none(valkey_server, monkeypatch):
    monkeypatch.setattr(server, "_REPLY_SECONDS", 0.3)
    monkeypatch.setattr(server, "LEASE_SECONDS", 1.0)
    queue = Server(valkey_server.url).open("name", lambda: layout_of([[1, 1]]))
    valkey_server.client().client_pause(400)
    assert queue.sync("a", Request(start=0, stop=1)).is_granted
    valkey_server.process.send_signal(signal.SIGSTOP)
    with pytest.raises(QueueError, match="Timeout"):
        queue.sync("a", Request())


def test_a_claim_is_granted_once_and_may_be_sent_twice(valkey_server):
    queue = Server(valkey_server.url).open("name", lambda: layout_of([[1] * 6]))
    claim = Request(start=0, stop=4, looks=True)
    assert [queue.sync(each, claim).is_granted for each in "aab"] == [True, True, False]
    queue.sync("b", Request(finished=[0]))  # Only the holder can end a lease.
    left = queue.sync("a", Request(finished=[1], looks=True, leaves=True))
    assert sorted(left.ranges) == [(0, 1, True), (2, 4, True), (4, 6, False)]


def test_a_damaged_queue_is_named(valkey_server):
    connection, client = Server(valkey_server.url), valkey_server.client()
    connection.open("name", lambda: layout_of([[1]]))
    client.hset(*client.keys("*:queue"), "layout", "nonsense")
    with pytest.raises(QueueError, match="is damaged"):
        connection.open("name", None)


def test_a_failover_is_waited_for_on_a_new_connection(tmp_path):
    with ValkeyServer(tmp_path) as running, socket.create_server(("127.0.0.1", 0)) as primary:
        ours, admin = Server(running.url), running.client()
        admin.replicaof(*primary.getsockname())
        before = admin.info()["total_connections_received"]
        promotion = threading.Timer(0.3, admin.replicaof, ["NO", "ONE"])
        promotion.start()
        assert ours.enlist("list", "a") == ["a"]
        promotion.join()
        assert admin.info()["total_connections_received"] > before
        ours.close()
        admin.close()
