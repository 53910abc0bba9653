"""Simulates two hosts with network namespaces and a link that delays each packet. It needs root.

The link is a relay between two TUN devices, as not every kernel has netem.
"""

import collections
import contextlib
import ctypes
import fcntl
import os
import select
import struct
import subprocess
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

_DEVICE, _PACKET_BYTES = "link0", 65_000
# Linux's CLONE_NEWNET, TUNSETIFF, and IFF_TUN | IFF_NO_PI.
_NEW_NETWORK, _SET_INTERFACE, _BARE_IP_PACKETS = 0x40000000, 0x400454CA, 0x1001
_libc = ctypes.CDLL(None, use_errno=True)


def _require_success(result: int) -> None:
    if result != 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def _make_host(number: int) -> tuple[int, int]:
    """Moves this thread to a new namespace. Returns descriptors of it and of its TUN device."""
    _require_success(_libc.unshare(_NEW_NETWORK))
    device = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(device, _SET_INTERFACE, struct.pack("16sH22x", _DEVICE.encode(), _BARE_IP_PACKETS))
    for command in (
        f"address add 10.0.0.{1 + number}/24 dev {_DEVICE}",
        f"link set {_DEVICE} mtu {_PACKET_BYTES} up",
        "link set lo up",
    ):
        subprocess.run(["ip", *command.split()], check=True)
    return os.open("/proc/thread-self/ns/net", os.O_RDONLY), device


def _relay(devices: tuple[int, ...], delay: float, stop: threading.Event) -> None:
    other = dict(zip(devices, reversed(devices), strict=True))
    held: collections.deque[tuple[float, int, bytes]] = collections.deque()
    while not stop.is_set():
        patience = max(held[0][0] - time.monotonic(), 0) if held else 0.1
        for device in select.select(devices, (), (), patience)[0]:
            held.append((time.monotonic() + delay, other[device], os.read(device, _PACKET_BYTES)))
        while held and held[0][0] <= time.monotonic():
            os.write(*held.popleft()[1:])


@contextlib.contextmanager
def two_hosts(delay: float) -> Iterator[list[str]]:
    """Yields the two hosts' namespace paths, for `enter`. `delay` is in seconds, each way."""
    with ThreadPoolExecutor(1) as thread:
        namespaces, devices = zip(*thread.map(_make_host, range(2)), strict=True)
    stop = threading.Event()
    relay = threading.Thread(target=_relay, args=(devices, delay, stop))
    relay.start()
    try:
        yield [f"/proc/{os.getpid()}/fd/{each}" for each in namespaces]
    finally:
        stop.set()
        relay.join()
        for each in (*namespaces, *devices):
            os.close(each)


def enter(namespace: str) -> None:
    """Joins a host's network namespace, and makes gloo use that host's link."""
    with open(namespace) as opened:
        _require_success(_libc.setns(opened.fileno(), _NEW_NETWORK))
    os.environ["GLOO_SOCKET_IFNAME"] = _DEVICE
