import glob
import os
import re
import sys

import pytest
from hypothesis import HealthCheck, settings

# Tests use the pool's own local Ray, which stays on this machine, and never someone's cluster.
os.environ.pop("RAY_ADDRESS", None)
os.environ["JAX_PLATFORMS"] = "cpu"
os.environ["JAX_NUM_CPU_DEVICES"] = "4"
if not glob.glob("/dev/nvidia[0-9]*"):
    os.environ.setdefault("TRITON_INTERPRET", "1")

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def refuse_ray_outside_its_folders(event, arguments):
    """`scripts/test quick` promises to start no Ray."""
    if event == "subprocess.Popen" and re.search("gcs_server|local_head", str(arguments[1])):
        test = os.environ.get("PYTEST_CURRENT_TEST", "")
        assert re.search("integration/|vllm_cpu/", test), "move this test to tests/integration"


sys.addaudithook(refuse_ray_outside_its_folders)


def pytest_runtest_setup(item):
    if item.get_closest_marker("long") and not os.environ.get("SAMPLEPOOL_LONG"):
        pytest.skip("set SAMPLEPOOL_LONG=1")


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """The folder of a random-weight model, by its name in `models.TINY` or in families.py."""
    from models import save_tiny

    root = tmp_path_factory.mktemp("models")

    def folder(name):
        if not (root / name).exists():
            save_tiny(name, root / name)
        return root / name

    return folder
