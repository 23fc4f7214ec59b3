"""Detects URLs that address this machine. Requests to them must bypass the proxies that the environment names."""

import socket
from ipaddress import IPv4Address, IPv6Address
from urllib.parse import urlsplit

LOOPBACK_HOST_NAMES = ("localhost", "localhost.localdomain", "ip6-localhost", "ip6-loopback")


def is_loopback_url(url: str) -> bool:
    """Return whether the host of `url` is this machine, without a DNS lookup. A malformed `url` gives False."""
    try:
        host = (urlsplit(url).hostname or "").removesuffix(".")
        if host in LOOPBACK_HOST_NAMES or host.endswith(".localhost") or host == socket.gethostname().lower():
            return True
        address = _parse_ip_address(host)
    except (ValueError, OSError):
        return False
    return address.is_loopback or address.is_unspecified


def _parse_ip_address(host: str) -> IPv4Address | IPv6Address:
    if ":" in host:
        address = IPv6Address(host)
        return address.ipv4_mapped or address
    # Unlike `ipaddress`, `inet_aton` accepts the short forms that the resolver accepts, such as 127.1.
    return IPv4Address(socket.inet_aton(host))
