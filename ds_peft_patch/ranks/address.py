"""Where the other ranks can reach this one. The host's own name will not do: it often resolves to 127.0.1.1."""

from __future__ import annotations

import ipaddress
import os
import socket
from collections.abc import Callable

import psutil

AS_MASTER = ""  # in place of an address: this rank is on the master's host, so reach it as you reach that


def listen(master: str, *, spans_hosts: bool = False) -> tuple[socket.socket, str]:
    """A listening socket, and the address to give to the others."""
    address = published = (named := _named_interface()) or _route_to(master) or "127.0.0.1"
    if spans_hosts and not named and is_loopback(address):
        address, published = "::" if socket.has_dualstack_ipv6() else "0.0.0.0", AS_MASTER
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    listener = socket.create_server((address, 0), family=family, backlog=4096, dualstack_ipv6=address == "::")
    listener.setblocking(False)
    return listener, published


def is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback


def _named_interface() -> str | None:
    if name := os.environ.get("GLOO_SOCKET_IFNAME", "").partition(",")[0]:
        if not (address := _address_of(name.__eq__)):
            raise OSError(f"GLOO_SOCKET_IFNAME names {name}, which has no address here")
        return address
    # NCCL's list holds prefixes, or after "=" whole names. After "^" it holds those to avoid, and the route decides.
    setting = os.environ.get("NCCL_SOCKET_IFNAME", "")
    for name in filter(None, setting.removeprefix("=").split(",")) if not setting.startswith("^") else ():
        if address := _address_of(name.__eq__ if setting[0] == "=" else lambda each, name=name: each.startswith(name)):
            return address
    return None


def _address_of(is_wanted: Callable[..., bool]) -> str | None:
    entries = [entry for name, entries in psutil.net_if_addrs().items() if is_wanted(name) for entry in entries]
    usable = [e.address for family in (socket.AF_INET, socket.AF_INET6) for e in entries if e.family == family]
    return next((address for address in usable if not address.startswith("fe80")), None)


def _route_to(host: str) -> str | None:
    try:
        family, kind, *_, target = min(socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM), key=lambda entry: entry[0])
    except socket.gaierror:  # A container may not know its own name. That does for one host.
        return None
    with socket.socket(family, kind) as probe:
        probe.connect(target)  # For a datagram socket this only picks the route.
        return probe.getsockname()[0]
