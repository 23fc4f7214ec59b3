"""The detection of loopback URLs."""

import pytest

from kod_proposals.core.loopback import is_loopback_url


@pytest.mark.parametrize(
    "host", ["localhost.", "a.b.localhost", "127.8.9.10", "127.1", "[::1]", "[::]", "[::ffff:127.0.0.1]"]
)
def test_every_form_of_a_loopback_host_is_detected(host):
    assert is_loopback_url(f"https://{host}:8000/v1")


@pytest.mark.parametrize("host", ["localhost.example", "notlocalhost", "127.0.0.1.example", "192.0.2.1", "[", ""])
def test_other_hosts_are_not_loopback(host):
    assert not is_loopback_url(f"https://{host}:8000/v1")
