"""A program that runs a Ray head on loopback until its standard input gets a byte or closes.

It is a process of its own so that the environment that it needs never touches the caller's, and so
that Ray ends with the caller however the caller ends.
"""

import os
import socket
import sys


def main(reply_fd: int) -> None:
    # Every head asks cloud metadata addresses where it runs. A proxy on a port that is bound and
    # never listens stops those requests on this machine.
    dead_end = socket.socket()
    dead_end.bind(("127.0.0.1", 0))
    proxy = f"http://127.0.0.1:{dead_end.getsockname()[1]}"
    for name, value in {
        "http_proxy": proxy,
        "https_proxy": proxy,
        "no_proxy": "127.0.0.1,localhost,::1",
    }.items():
        os.environ[name] = os.environ[name.upper()] = value
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    # Despite its name, this is what stops Ray from swapping 127.0.0.1 for the outward address.
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"

    import ray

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
