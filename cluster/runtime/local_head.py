"""A program that runs a Ray head on loopback until its standard input gets a byte or closes.

It is a process of its own so that the environment that it needs never touches the caller's, and so
that Ray ends with the caller however the caller ends.
"""

import os
import socket
import sys


def dead_end() -> socket.socket:
    """A port that is bound and never listens."""
    port = socket.socket()
    port.bind(("127.0.0.1", 0))
    return port


def confinement(port: socket.socket) -> dict[str, str]:
    """The environment that keeps Ray's processes on this machine."""
    # Every head asks cloud metadata addresses where it runs. A dead proxy stops those requests.
    proxy = f"http://127.0.0.1:{port.getsockname()[1]}"
    proxies = {"http_proxy": proxy, "https_proxy": proxy, "no_proxy": "127.0.0.1,localhost,::1"}
    return {
        **proxies,
        **{name.upper(): value for name, value in proxies.items()},
        "RAY_USAGE_STATS_ENABLED": "0",
        # Despite its name, this is what stops Ray from swapping 127.0.0.1 for the outward address.
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    }


def main(reply_fd: int) -> None:
    port = dead_end()
    os.environ.update(confinement(port))
    # A raylet's first try to reach its own store comes too soon, and it would then sleep a second.
    os.environ["RAY_raylet_client_connect_timeout_milliseconds"] = "10"  # noqa: SIM112
    os.environ["RAY_raylet_client_num_connect_attempts"] = "1000"  # noqa: SIM112

    import ray
    from ray._private.node import Node

    # With no autoscaler, dashboard or forwarded logs, these three only take seconds to start.
    for idle in ("start_monitor", "start_api_server", "start_log_monitor"):
        setattr(Node, idle, lambda *_, **__: None)
    ray.init(
        address="local",
        include_dashboard=False,
        log_to_driver=False,
        object_store_memory=256 << 20,
        _node_ip_address="127.0.0.1",
    )
    try:
        os.write(reply_fd, f"{ray.get_runtime_context().gcs_address}\n".encode())
        sys.stdin.buffer.read(1)
    finally:
        ray.shutdown()


if __name__ == "__main__":
    main(int(sys.argv[1]))
