"""Addresses, tokens and TLS. No test here connects to an address off loopback."""

import logging
import socket
from contextlib import ExitStack, closing, suppress

import pytest
from support.bags import episode_messages, made_up_rows, write_bag
from support.replay import praxis, small_bundle
from support.served import PATIENCE, TOKEN, Server, make_certificate, until
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from praxis_ros.credentials import without_secrets
from praxis_ros.errors import PraxisError
from praxis_ros.inference import link
from praxis_ros.inference.address import ServerAddress
from praxis_ros.inference.remote import WaitingRemote
from praxis_ros.server.client import MAX_CONNECTIONS


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    return small_bundle(tmp_path_factory.mktemp("served") / "bundle").path


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    """A folder with two certificates for 127.0.0.1, and their keys."""
    folder = tmp_path_factory.mktemp("keys")
    for name in ("gpu", "other"):
        make_certificate(folder, name)
    return folder


@pytest.fixture(scope="module")
def secure(bundle, keys):
    files = ("--tls-cert", keys / "gpu.crt", "--tls-key", keys / "gpu.key")
    with Server(bundle, *files, token=TOKEN) as server:
        yield server


@pytest.mark.parametrize(
    ("given", "url"),
    [
        (" localhost ", "ws://localhost:8000"),
        ("WS://127.0.0.2:9/", "ws://127.0.0.2:9"),
        ("wss://gpu/praxis/api/v1/session", "wss://gpu:443/praxis"),
        ("[::1]:9", "ws://[::1]:9"),
    ],
)
def test_an_address_is_normalized(given, url):
    assert ServerAddress(given).url == url


@pytest.mark.parametrize("given", ["", "http://gpu", "wss://gpu:x", "wss://g pu", "wss://a..b"])
def test_an_invalid_address_is_refused(given):
    with pytest.raises(PraxisError, match="not valid"):
        ServerAddress(given)


@pytest.mark.parametrize(
    "given", ["gpu", "ws://192.0.2.1:9", "[2001:db8::1]", "0.0.0.0", "localhost.example.invalid"]
)
def test_off_loopback_a_client_needs_tls_or_the_opt_out(given, monkeypatch):
    for value in ("", "0", "false"):
        monkeypatch.setenv("PRAXIS_ALLOW_UNENCRYPTED", value)
        with pytest.raises(PraxisError, match=r"not encrypted.*wss://.*PRAXIS_ALLOW_UNENCRYPTED=1"):
            ServerAddress(given)
    monkeypatch.setenv("PRAXIS_ALLOW_UNENCRYPTED", "1")
    assert ServerAddress(given).url.startswith("ws://")


@pytest.mark.parametrize(
    ("options", "token", "message"),
    [
        ("--host 0.0.0.0", "short", "needs a token"),
        ("--host=", "short", "needs a token"),
        ("--host 0.0.0.0", TOKEN, "is not encrypted"),
        ("--host ::", TOKEN, "is not encrypted"),
        ("--port 70000", "", "--port must be"),
        ("--max-clients 0", "", "--max-clients must be"),
        ("--max-load nan", "", "--max-load must be"),
        ("--idle-timeout nan", "", "--idle-timeout must be"),
        ("--tls-key gpu.key", "", "needs --tls-cert"),
        ("--tls-cert lost.crt --tls-key gpu.key", "", "cannot read the certificate lost.crt"),
        ("--tls-cert gpu.crt --tls-key lost.key", "", "cannot read the private key lost.key"),
        ("--tls-cert gpu.crt", "", "gpu.crt holds no private key"),
        ("--tls-cert gpu.key --tls-key gpu.crt", "", "gpu.key holds no certificate"),
        ("--tls-cert gpu.crt --tls-key other.key", "", "key values mismatch"),
    ],
)
def test_invalid_options_are_refused(bundle, keys, monkeypatch, capsys, options, token, message):
    monkeypatch.setenv("PRAXIS_TOKEN", token)
    monkeypatch.setattr(
        "praxis_ros.server.host.PolicyHost", None
    )  # so that it cannot come to listen
    monkeypatch.chdir(keys)
    assert praxis("serve", bundle, *options.split()) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    "address",
    [
        *("https://me:hunter2@localhost", "me:hunter2@localhost", "wss://hunter2@localhost"),
        *("wss://me:1/hunter2@localhost", "wss://me:a@hunter2@localhost:x"),
        *("ws://localhost:x?token=hunter2", f"ws://localhost:x/{TOKEN}"),
    ],
)
def test_no_command_repeats_a_secret(bundle, tmp_path, monkeypatch, capsys, address):
    monkeypatch.setenv("PRAXIS_TOKEN", TOKEN)
    bag = write_bag(tmp_path / "bag", episode_messages(made_up_rows(5)))
    output = ("--output", tmp_path / "out")
    for words in (
        ("doctor", "--server", address),
        ("doctor", "--bundle", address),
        ("replay", bag, "--bundle", bundle, "--set", f"server={address}", *output),
        ("compare", bag, "--bundle", bundle, "--against", address, *output),
        ("serve", bundle, address, "--token", "hunter2"),
    ):
        try:
            status = praxis(*words)
        except SystemExit as refusal:
            status = refusal.code
        printed = "".join(capsys.readouterr())
        assert status == 2 and "hunter2" not in printed and TOKEN not in printed, words


def test_other_text_is_not_masked():
    text = (
        "hf://runway/praxis@main at wss://gpu:8000: the token is wrong; /data/a@b takes 64 tokens"
    )
    assert without_secrets(text) == text


def test_tls_and_a_token(secure, keys, monkeypatch, caplog):
    caplog.set_level(logging.DEBUG)

    def refused(url, why):
        with pytest.raises(PraxisError, match=why):
            WaitingRemote(url)

    refused(secure.url, r"not trusted \(self.signed certificate.*set SSL_CERT_FILE")
    monkeypatch.setenv("SSL_CERT_FILE", str(keys / "lost.crt"))
    refused(secure.url, "lost.crt, which is not a file")
    monkeypatch.setenv("SSL_CERT_FILE", str(keys / "gpu.crt"))
    refused(f"wss://localhost:{secure.port}", "mismatch.*name localhost")
    refused(secure.url, "token is missing or wrong. Set PRAXIS_TOKEN to the server's")
    monkeypatch.setenv("PRAXIS_TOKEN", f"{TOKEN}\r\n")
    with closing(WaitingRemote(secure.url)) as remote:
        remote.load(lambda: False)
        assert remote.health().ready
    assert TOKEN not in caplog.text


def test_connections_count_before_their_tls_handshake(secure, keys, monkeypatch):
    monkeypatch.setenv("SSL_CERT_FILE", str(keys / "gpu.crt"))
    monkeypatch.setenv("PRAXIS_TOKEN", TOKEN)

    def describes():
        with suppress(PraxisError):
            return ServerAddress(secure.url).describe()

    with ExitStack() as silent:
        for _ in range(MAX_CONNECTIONS):
            silent.enter_context(socket.create_connection((secure.host, secure.port), PATIENCE))
        assert not describes()
    until(describes)


def test_a_web_page_cannot_use_a_server_without_a_token(bundle):
    with Server(bundle) as server:
        with pytest.raises(InvalidStatus, match="403"):
            connect(server.url + link.TICKS_PATH, origin="https://example.invalid", proxy=None)
        for path in (link.DESCRIPTION_PATH, "/health"):
            for host in ("example.invalid", "127.0.0.1.example.invalid:8000", "[", ""):
                assert server.get(path, Host=host)[0] == 403
            for host in ("localhost:9", "LOCALHOST", "127.0.0.1", "[::1]:9"):
                assert server.get(path, Host=host)[0] == 200
