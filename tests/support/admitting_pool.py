"""A pool with real admission and no model, and the real server in this process on top of it."""

import contextlib
import threading
from types import SimpleNamespace
from unittest import mock

from live_server import KEY, NAME, Client
from processes import wait_until

from samplepool.cluster.client import PoolInfo
from samplepool.cluster.config import PoolConfig
from samplepool.cluster.model.description import ModelDescription
from samplepool.cluster.model.fingerprints import Fingerprints
from samplepool.cluster.requests.admission import Admission
from samplepool.cluster.requests.rules import AdmissionRules
from samplepool.cluster.server import runner
from samplepool.cluster.server import service as service_module
from samplepool.cluster.server.app import make_app
from samplepool.cluster.server.isolation.keys import ApiKeys


class AdmittingPool:
    """Each request ends with no tokens: at once, or while `holds` is set, at `finish`."""

    failure = None

    def __init__(self, folder, max_model_len=2048):
        config = PoolConfig()
        model = ModelDescription(str(folder), config)
        self.tokenizer = model.tokenizer
        self.info = PoolInfo(
            model=NAME, vocab_size=model.vocab_size, max_model_len=max_model_len, max_num_seqs=256
        )
        admission = Admission(
            AdmissionRules.of(model, max_model_len, Fingerprints([("none", config)], str), 0)
        )
        self.admit = admission.admit
        self.sampling_params = admission.sampling_params
        self.close = admission.close
        self.holds = False
        self.running = []
        self._lock = threading.Lock()

    def status(self):
        return SimpleNamespace(replicas=[None], error=None)

    last_status = status

    def count_refusal(self, reason):
        pass

    def submit(self, requests, wait=True):
        with self._lock:
            self.running += requests
        for request in () if self.holds else requests:
            self.finish(request)

    def abandon(self, requests):
        gone = set(requests)
        with self._lock:
            self.running = [request for request in self.running if request not in gone]

    def finish(self, request):
        self.abandon([request])
        request.unfinished = 0
        for choice in request.choices:
            choice.finish("length")
        request.listener(request.take_output(request.choices))


@contextlib.contextmanager
def serving(pool):
    """A client of a server on `pool`. Its `service` is the server's."""
    service = service_module.Service(NAME, {})
    with mock.patch.object(service_module, "MemoryTrimmer"):  # It would retune pytest's malloc.
        service.open(pool)
    listener = runner.listen("127.0.0.1", 0)
    client = Client(listener.getsockname()[1])
    client.service = service
    with runner.serving_http(make_app(service, ApiKeys(KEY)), listener), client.http:
        wait_until(lambda: client.status("/health") == 200)
        yield client
