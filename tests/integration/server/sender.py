"""A trainer's process, which sends tensors over Gloo when the test tells it to.

Run as a program it reads commands as lines of JSON. With `vllm`, the HTTP client, the rendezvous
and the packing are vLLM's own code, which takes many seconds to import.
"""

import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import requests
import torch
from safetensors.torch import load_file

BUFFER_BYTES = 50_000  # Several tensors of the tiny model fit, and not all.


class Sender:
    """The test's end. Each call returns the server's error, or None."""

    def __init__(self, url, key, client="plain"):
        command = [sys.executable, __file__, url, key, client]
        self.process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )

    def tell(self, method, **arguments):
        print(json.dumps([method, arguments], default=str), file=self.process.stdin, flush=True)

    def __call__(self, method, **arguments):
        self.tell(method, **arguments)
        return json.loads(self.process.stdout.readline())

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.communicate()


class Trainer:
    def __init__(self, url, key, client):
        self.url = url
        self.headers = {"Authorization": f"Bearer {key}"}
        self.threads = ThreadPoolExecutor()
        self.vllm = None
        if client == "vllm":
            from vllm.distributed.weight_transfer.clients import HTTPVLLMWeightSyncClient

            self.vllm = HTTPVLLMWeightSyncClient(url)

    def call(self, route, **body):
        if self.vllm:
            getattr(self.vllm, route)(**body)
        else:
            requests.post(f"{self.url}/{route}", json=body, headers=self.headers).raise_for_status()

    def join(self, port, packed=False):
        self.packed = packed
        self.group = None
        info = {"master_address": "127.0.0.1", "master_port": port, "rank_offset": 1}
        info |= {"world_size": 2, "packed": packed, "packed_buffer_size_bytes": BUFFER_BYTES}
        info |= {"backend": "gloo"} if torch.cuda.is_available() else {}
        joined = self.threads.submit(self.call, "init_weight_transfer_engine", init_info=info)
        if self.vllm:
            from vllm.distributed.utils import StatelessProcessGroup

            store = StatelessProcessGroup.create("127.0.0.1", port, rank=0, world_size=2).store
        else:
            store = torch.distributed.TCPStore("127.0.0.1", port, 2, is_master=True)
        self.group = torch.distributed.ProcessGroupGloo(store, 0, 2, timedelta(seconds=60))
        joined.result()

    def start(self):
        self.call("start_weight_update")

    def send(self, folder, part=(None,), fault=None):
        """`part` is a slice of the checkpoint's tensors, and the `fault` is in its second one."""
        tensors = sorted(load_file(f"{folder}/model.safetensors").items())[slice(*part)]
        name, second = tensors[1]
        tensors[1] = {
            "nan": (name, second * torch.nan),
            "shape": (name, second[1:]),
            "name": ("no.such.weight", second),
        }.get(fault, tensors[1])
        info = {
            "names": [name for name, _ in tensors],
            "dtype_names": [str(tensor.dtype).removeprefix("torch.") for _, tensor in tensors],
            "shapes": [list(tensor.shape) for _, tensor in tensors],
        }
        if fault in ("short", "long"):
            tensors[1] = name, second[1:] if fault == "short" else torch.cat([second, second])
        received = self.threads.submit(self.call, "update_weights", update_info=info)
        try:
            for index, tensor in enumerate(self.broadcasts(tensors)):
                if index == 1 and fault in ("die", "freeze"):
                    os.kill(os.getpid(), signal.SIGKILL if fault == "die" else signal.SIGSTOP)
                if index == 1 and fault == "stall":
                    break
                self.group.broadcast(tensor, 0).wait()
        finally:
            received.result()

    def broadcasts(self, tensors):
        if not self.packed:
            return [tensor for _, tensor in tensors]
        from vllm.distributed.weight_transfer.packed_tensor import pack_tensors

        items = iter(tensors)
        chunks = list(iter(lambda: pack_tensors(items, lambda item: item[1], BUFFER_BYTES), None))
        assert 1 < len(chunks) < len(tensors)
        return [chunk.packed_tensor for chunk in chunks]

    def finish(self, version=None):
        self.call("finish_weight_update", weight_version=version)

    def update(self, folder, version):
        self.start()
        self.send(folder)
        self.finish(version)

    def leave(self):
        self.call("shutdown_weight_transfer_engine")


def main():
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # Gloo and vLLM print there.
    trainer = Trainer(*sys.argv[1:])
    for method, arguments in map(json.loads, sys.stdin):
        error = None
        try:
            getattr(trainer, method)(**arguments)
        except requests.HTTPError as refusal:
            error = f"{refusal.response.status_code} {refusal.response.json()['error']['message']}"
        print(json.dumps(error), file=replies, flush=True)


if __name__ == "__main__":
    main()
