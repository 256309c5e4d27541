"""The token and the address are checked before any socket is opened."""

import socket

import pytest

import zoo
from zoo.serving.access import TOKEN_VARIABLE, AccessPolicy, parse_address


@pytest.fixture(autouse=True)
def forbid_binding(monkeypatch):
    monkeypatch.delenv(TOKEN_VARIABLE, raising=False)
    monkeypatch.setattr(socket, "create_server", lambda *_, **__: pytest.fail("a socket was opened"))


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ({"host": "0.0.0.0"}, "requires a token"),
        ({"host": "::"}, "requires a token"),
        ({"host": ""}, "must be an IP address"),
        ({"token_file": "absent-token-file"}, "No such file"),
        ({"port": 65536}, "--port"),
        ({"workers": 0}, "--workers"),
        ({"poll_interval": float("nan")}, "--poll-interval"),
    ],
)
def test_serve_refuses_invalid_option_before_binding(arguments, expected_message):
    with pytest.raises(zoo.UserError, match=expected_message):
        zoo.serve("model", **arguments)


def test_policy_refuses_short_token_without_quoting_it(monkeypatch):
    monkeypatch.setenv(TOKEN_VARIABLE, "secret")
    with pytest.raises(zoo.UserError, match="at least 16") as error:
        AccessPolicy.from_address(parse_address("0.0.0.0"), None)
    assert "secret" not in str(error.value)


def test_policy_reads_token_file_with_byte_order_mark_and_newline(tmp_path):
    token_file = tmp_path / "token"
    token_file.write_bytes(b"\xef\xbb\xbf0123456789abcdef\r\n")
    policy = AccessPolicy.from_address(parse_address("0.0.0.0"), token_file)
    assert policy.is_authorized(b"bearer 0123456789abcdef")
    assert not policy.is_authorized(b"Basic 0123456789abcdef")
    assert not policy.is_authorized(b"")
    assert policy.is_host_allowed(b"scoring.example.com")
    assert "0123" not in repr(policy)
