"""Which packets may leave and enter a trial's network. The rules stay in force if this program dies."""

import fcntl
import os
import socket
import struct
from collections.abc import Iterable
from ipaddress import IPv4Network, IPv6Network, ip_network

from . import nftables as nft

Network = IPv4Network | IPv6Network
MARK = 0x6D68
"""On this program's own sockets. Setting it takes a privilege that the task lacks."""

_GATE_MAC_PREFIX = b"\x06mh"
_SET_MAC, _ETHERNET = 0x8924, 1
_ENGINE_RESOLVER = ip_network("127.0.0.11")
# Where clouds hand out the machine's own credentials: the link-local range, and the addresses that Alibaba
# Cloud, AWS and Google Cloud use outside it.
METADATA = [
    ip_network(each) for each in ("169.254.0.0/16", "100.100.100.200", "fd00:ec2::254", "fd20:ce::254")
]
# For each IP version: the filter's number for it, and where the source and the destination lie.
_LAYOUT = {4: (2, 12, 16), 6: (10, 8, 24)}
_ACCEPT, _DROP = nft.verdict(nft.ACCEPT), nft.verdict(nft.DROP)


def _within(network: Network, inbound: bool = False) -> bytes:
    family, source, destination = _LAYOUT[network.version]
    return (
        nft.meta(nft.META_FAMILY)
        + nft.compare(bytes([family]))
        + nft.payload(nft.NETWORK, source if inbound else destination, network.max_prefixlen // 8)
        + nft.compare(network.network_address.packed, nft.AT_LEAST)
        + nft.compare(network.broadcast_address.packed, nft.AT_MOST)
    )


def _protocol(number: int) -> bytes:
    return nft.meta(nft.META_PROTOCOL) + nft.compare(bytes([number]))


def _fixed_rules() -> list[nft.Message]:
    loopback, marked = (nft.compare(struct.pack("I", n)) for n in (socket.if_nametoindex("lo"), MARK))
    # IPv6 finds its neighbours with these. Forging one takes a raw socket.
    discovery = (
        _protocol(socket.IPPROTO_ICMPV6),
        nft.payload(nft.TRANSPORT, 0, 1),
        nft.compare(bytes([135]), nft.AT_LEAST),
        nft.compare(bytes([136]), nft.AT_MOST),
    )
    return [
        nft.rule("out", nft.meta(nft.META_MARK), marked, nft.set_connection(nft.CT_MARK), _ACCEPT),
        # The engine's resolver is on loopback, and would carry any question outside.
        nft.rule("out", _within(_ENGINE_RESOLVER), _DROP),
        nft.rule("out", nft.meta(nft.META_OIF), loopback, _ACCEPT),
        nft.rule("out", *discovery, _ACCEPT),
        nft.rule("out", nft.verdict(nft.JUMP, "to")),
        nft.rule("out", _protocol(socket.IPPROTO_TCP), nft.tcp_reset()),
        nft.rule("in", nft.meta(nft.META_IIF), loopback, _ACCEPT),
        # Two trials that send to each other at once would each see a reply.
        nft.rule("in", nft.payload(nft.LINK, 6, len(_GATE_MAC_PREFIX)), nft.compare(_GATE_MAC_PREFIX), _DROP),
        nft.rule("in", *discovery, _ACCEPT),
        nft.rule("in", nft.connection(nft.CT_DIRECTION), nft.compare(b"\1", nft.UNEQUAL), _DROP),
        nft.rule("in", nft.connection(nft.CT_MARK), marked, _ACCEPT),
        nft.rule("in", nft.verdict(nft.JUMP, "from")),
    ]


def _openings(networks: Iterable[Network]) -> list[nft.Message]:
    return [
        nft.rule(chain, _within(network, inbound=chain == "from"), _ACCEPT)
        for network in networks
        for chain in ("to", "from")
    ]


class Firewall:
    """Starts shut. Every packet is judged by its address, so an open connection has no privilege."""

    def __init__(self) -> None:
        chains = [
            nft.chain("out", nft.OUTPUT),
            nft.chain("in", nft.INPUT),
            nft.chain("to"),
            nft.chain("from"),
        ]
        nft.commit([nft.table(), *chains, *_fixed_rules()])
        with socket.socket() as handle:
            address = _GATE_MAC_PREFIX + os.urandom(3)
            fcntl.ioctl(handle, _SET_MAC, struct.pack("16sH22s", b"eth0", _ETHERNET, address))

    def replace(self, networks: Iterable[Network], but: Iterable[Network] = ()) -> None:
        shut = [nft.rule("to", _within(network), _DROP) for network in but]
        nft.commit([nft.flush("to"), nft.flush("from"), *shut, *_openings(networks)])

    def add(self, networks: Iterable[Network]) -> None:
        if rules := _openings(networks):
            nft.commit(rules)
