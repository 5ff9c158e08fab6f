"""A program for test_namespaces.py, which runs it in a network namespace of its own."""

import contextlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import ray
from disturbance import FAULTS, disturb, undisturbed
from processes import reserved, wait_until

from samplepool import Pool

HEAD = "192.0.2.1"
RAY = [str(Path(sys.executable).with_name("ray")), "start", "--object-store-memory=100000000"]
CUT = "add table ip cut; " + "".join(
    f"add chain ip cut {hook} {{ type filter hook {hook} priority 0; }}; "
    f"add rule ip cut {hook} {side}ifname uplink drop; "
    for hook, side in (("input", "i"), ("output", "o"))
)


def run(*command):
    subprocess.run(command, check=True, stdout=subprocess.DEVNULL)


def ip(commands, inside=()):
    for command in commands.split(";"):
        run(*inside, "ip", *command.split())


def add_node(number):
    """Returns its address, and the command prefix that enters its namespace."""
    holder, address = (
        subprocess.Popen(["unshare", "--net", "sleep", "infinity"]),
        f"192.0.2.{number}",
    )
    wait_until(lambda: namespace_of(holder.pid) != namespace_of(os.getpid()))
    inside = ["nsenter", "--net", f"--target={holder.pid}"]
    ip(f"link add port{number} type veth peer name uplink netns {holder.pid}")
    ip(f"link set port{number} master switch up")
    ip(f"link set lo up; address add {address}/24 dev uplink; link set uplink up", inside)
    run(*inside, *RAY, f"--address={HEAD}:6379", f"--node-ip-address={address}", "--num-cpus=2")
    return address, inside


def namespace_of(pid):
    return os.readlink(f"/proc/{pid}/ns/net")


def kill_node(inside):
    doomed = namespace_of(inside[-1].removeprefix("--target="))
    for process in psutil.process_iter():
        with contextlib.suppress(OSError, psutil.Error):
            if namespace_of(process.pid) == doomed:
                process.kill()


def main(folder):
    ip(f"link set lo up; link add switch type bridge; address add {HEAD}/24 dev switch")
    ip("link set switch up")
    head = ["--head", f"--node-ip-address={HEAD}", "--include-dashboard=false", "--num-cpus=0"]
    os.environ["RAY_TMPDIR"] = folder  # Also for the note of which cluster is the machine's own.
    run(*RAY, *head)
    nodes = dict(map(add_node, (2, 3, 4)))
    ray.init(f"{HEAD}:6379", _node_ip_address=HEAD, log_to_driver=False)

    options = {"data_parallel_size": 2, "heartbeat_timeout": 6, "max_num_batched_tokens": 1024}
    with Pool("distilbert/distilgpt2", **options) as pool:
        expected, cut_off = undisturbed(pool), []

        def partition(_, replica):
            cut_off.append(nodes[replica.shards[0].host])
            run(*cut_off[0], "nft", CUT)

        for fault in (*FAULTS.values(), partition):
            disturb(pool, expected, fault)
        # The old replica comes back with its steps still in flight, and must not be heard.
        run(*cut_off[0], "nft", "delete table ip cut")
        disturb(pool, expected, lambda _, replica: kill_node(nodes[replica.shards[0].host]))
        assert pool.status().ready
    wait_until(lambda: reserved() == (0, 0), 90)


with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as temporary:
    main(temporary)
