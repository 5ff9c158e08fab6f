"""Run a program where there is an outward address and a default route, and see where it sends."""

import ipaddress
import re
import shutil
import subprocess

import pytest

_NAMESPACE = ["unshare", "--net", "--map-root-user"]
# Both ends of the link are inside the namespace, so nothing sent on it can leave.
_NETWORK = """
ip link set lo up
ip link add outward type veth peer name nowhere
ip address add 192.0.2.2/24 dev outward
ip link set outward up && ip link set nowhere up
ip route add default via 192.0.2.1
exec "$@"
"""


def is_loopback(text):
    address = ipaddress.ip_address(text)
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def run_traced(program, trace):
    """What it printed, and each (address, port) that any of its processes sent to."""
    tools = all(map(shutil.which, ("unshare", "ip", "strace")))
    if not tools or subprocess.run([*_NAMESPACE, "true"]).returncode:
        pytest.skip("needs unshare, ip, strace and the right to make a network namespace")
    calls = "trace=connect,sendto,sendmsg,sendmmsg"
    strace = ["strace", "-f", "--seccomp-bpf", "-s", "0", "-e", calls, "-o", trace]
    command = [*_NAMESPACE, "bash", "-ec", _NETWORK, "bash", *strace, *program]
    printed = subprocess.check_output(command, text=True, timeout=300)
    pattern = r'_port=htons\((\d+)\).*?(?:inet_addr\(|AF_INET6, )"([^"]+)"'
    found = re.findall(pattern, trace.read_text())
    return printed, {(address, int(port)) for port, address in found}


def outward(targets):
    """A name lookup would leave the machine by way of a resolver on loopback."""
    return {(address, port) for address, port in targets if port == 53 or not is_loopback(address)}
