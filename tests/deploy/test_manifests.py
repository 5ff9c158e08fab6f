"""What can be known about deploy/ without Kubernetes, Docker or other machines."""

import json
import os
import pkgutil
import re
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path

import jsonschema
import pytest
import typer
import yaml
from ray.autoscaler._private.util import prepare_config, validate_config
from ray.serve.schema import ServeDeploySchema

from samplepool import InvalidParameterError
from samplepool.cli import app
from samplepool.cluster.config import PoolConfig
from samplepool.cluster.replicas.hardware import resolve_hardware
from samplepool.cluster.replicas.nodes import choose_nodes
from samplepool.cluster.runtime.ray_internals import TESTED_RAY
from samplepool.flags import split_options

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"
GUIDE = ROOT / "docs/deployment.md"
SCHEMAS = os.environ.get("KUBERAY_SCHEMAS")
KINDS = ["RayCluster", "RayJob", "RayService"]
needs_schemas = pytest.mark.skipif(
    not SCHEMAS, reason="set KUBERAY_SCHEMAS to a folder of KubeRay's schemas: docs/deployment.md"
)


def manifest(kind, old="", new=""):
    text = (DEPLOY / f"kuberay/{kind.lower()}.yaml").read_text()
    assert old in text
    return yaml.safe_load(text.replace(old, new))


def cluster_of(kind):
    spec = manifest(kind)["spec"]
    return spec.get("rayClusterSpec") or spec.get("rayClusterConfig") or spec


def container_of(group):
    [container] = group["template"]["spec"]["containers"]
    return container


def closed(schema):
    """Kubernetes drops an unknown field, where JSON Schema would allow it."""
    if "properties" in schema:
        fields = {name: closed(field) for name, field in schema["properties"].items()}
        return schema | {"properties": fields, "additionalProperties": False}
    inner = [key for key in ("items", "additionalProperties") if isinstance(schema.get(key), dict)]
    return schema | {key: closed(schema[key]) for key in inner}


def check_schema(document):
    schema = closed(json.loads(Path(SCHEMAS, f"{document['kind']}.json").read_text()))
    jsonschema.Draft4Validator(schema).validate(document)


class CheckedError(Exception):
    """Stops a command between checking its options and starting its pool."""


def check_command(line):
    """Returns the pool's options, if the command has a pool."""
    _, name, *arguments = shlex.split(line)
    command = typer.main.get_command(app).commands[name]
    context = command.make_context(name, arguments)
    module = sys.modules[command.callback.__module__]
    if not hasattr(module, "split_options"):
        return None

    def check_and_stop(*arguments, **keywords):
        raise CheckedError(split_options(*arguments, **keywords)[0])

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(module, "split_options", check_and_stop)
        with pytest.raises(CheckedError) as checked:
            command.invoke(context)
    return PoolConfig(**checked.value.args[0])


def check_serve_config(text):
    """Returns the pool's options."""
    config = yaml.safe_load(text)
    parsed = ServeDeploySchema.model_validate(config)
    if parsed.model_dump(exclude_unset=True) != config:
        raise ValueError("Ray Serve would ignore a field")
    [application] = parsed.applications
    pkgutil.resolve_name(application.import_path)(application.args)
    return PoolConfig(**{k: v for k, v in application.args.items() if k in PoolConfig.model_fields})


def submitted(tmp_path, *arguments):
    """The command that deploy/submit-job sends to the cluster."""
    (tmp_path / "ray").write_text('#!/bin/sh\nprintf "%s\\n" "$@"\n')
    (tmp_path / "ray").chmod(0o755)
    environment = {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    words = subprocess.check_output([DEPLOY / "submit-job", *arguments], env=environment, text=True)
    return shlex.join(words.partition("\n--\n")[2].splitlines())


def pool_of(kind, tmp_path):
    spec = manifest(kind)["spec"]
    if kind == "RayService":
        return check_serve_config(spec["serveConfigV2"])
    if kind == "RayJob":
        return check_command(spec["entrypoint"])
    [example] = commands_in(GUIDE, "deploy/submit-job")
    return check_command(submitted(tmp_path, *shlex.split(example)[1:]))


def commands_in(path, program="samplepool"):
    text = path.read_text().replace("\\\n", " ")
    return re.findall(rf"(?:^|  |-- )({program} +[^&\n]+)", text, re.MULTILINE)


@needs_schemas
@pytest.mark.parametrize("kind", KINDS)
def test_a_manifest_fits_kuberays_schema(kind):
    document = manifest(kind)
    assert (document["apiVersion"], document["kind"]) == ("ray.io/v1", kind)
    check_schema(document)


@needs_schemas
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(
    ("old", "new"),
    [("tolerations", "toleration"), ("mode: token", "mode: on"), ('num-cpus: "0"', "num-cpus: 0")],
)
def test_the_schema_check_finds_a_mistake(kind, old, new):
    with pytest.raises(jsonschema.ValidationError):
        check_schema(manifest(kind, old, new))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("hardware", ["CPU", "GPU", "TPU", "Mixed"])
def test_the_pool_fits_the_workers_that_the_guide_asks_for(kind, hardware, tmp_path, monkeypatch):
    row = rf"^\| {hardware} \| (\d) \| (\d) \| (\d) \| `(.*)` \|$"
    *counts, options = re.search(row, GUIDE.read_text(), re.MULTILINE).groups()
    groups = cluster_of(kind)["workerGroupSpecs"]
    if hardware == "CPU":
        assert [group["replicas"] for group in groups] == list(map(int, counts))
    ray_names = {"cpu": "CPU", "nvidia.com/gpu": "GPU", "google.com/tpu": "TPU"}
    nodes = {}
    for group, count in zip(groups, map(int, counts), strict=True):
        limits = container_of(group)["resources"]["limits"]
        node = {ray_names[name]: size for name, size in limits.items() if name in ray_names}
        nodes |= {(group["groupName"], number): node for number in range(count)}

    listed = [{"NodeID": node, "Alive": True, "Resources": has} for node, has in nodes.items()]
    monkeypatch.setattr("ray.nodes", lambda: listed)
    pool, used = pool_of(kind, tmp_path).model_copy(update=yaml.safe_load(options)), set()
    for group in (resolve_hardware(config, own_ray=False) for config in pool.groups().values()):
        shard = {"CPU": group.cpus_per_shard, **(group.resources_per_shard or {})}
        replica = {name: size * group.shards for name, size in shard.items()}
        used.update(choose_nodes(replica, group.data_parallel_size, nodes, {}))
    assert used == set(nodes)


@pytest.mark.parametrize("kind", KINDS)
def test_the_pod_monitor_reaches_the_pools_metrics(kind, tmp_path):
    monitor, head = manifest("PodMonitor")["spec"], cluster_of(kind)["headGroupSpec"]
    labels = head["template"]["metadata"]["labels"]
    assert monitor["selector"]["matchLabels"].items() <= labels.items()
    names = [endpoint["port"] for endpoint in monitor["podMetricsEndpoints"]]
    [port] = [x["containerPort"] for x in container_of(head)["ports"] if x["name"] in names]
    if kind == "RayService":
        assert port == 8000  # Ray Serve's own.
    else:
        pool = pool_of(kind, tmp_path)
        assert (pool.metrics_host, pool.metrics_port) == ("0.0.0.0", port)


def test_every_file_names_the_same_ray_and_image():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    text = "".join(path.read_text() for path in [GUIDE, *DEPLOY.rglob("*")] if path.is_file())
    assert set(re.findall(r"samplepool[\w-]*:(\d+\.[\d.]*\d)", text)) == {project["version"]}
    [version] = set(re.findall(r"(?:rayVersion: |RAY_VERSION=|ray==)(\d[\d.]*)", text))
    assert version.startswith(f"{TESTED_RAY}.")
    assert f"ray=={TESTED_RAY}.*" in project["dependencies"]
    assert project["optional-dependencies"]["ray"] == [f"ray[data,default,serve]=={TESTED_RAY}.*"]
    extras = ",".join(re.findall(r"[.)]\[([\w,]+)[]$]", text)).split(",")
    assert set(extras) <= set(project["optional-dependencies"])


def test_the_image_is_built_from_every_package():
    setuptools = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["setuptools"]
    kept = re.findall(r"^!(.*)", (ROOT / ".dockerignore").read_text(), re.MULTILINE)
    assert set(kept) == {"README.md", "pyproject.toml", *setuptools["package-dir"].values()}


@pytest.mark.parametrize("path", [GUIDE, DEPLOY / "Dockerfile.model"], ids=lambda path: path.name)
def test_the_commands_parse(path):
    commands = commands_in(path)
    assert commands
    for command in commands:
        check_command(command)


def test_the_callers_flags_reach_the_submitted_job_and_win(tmp_path):
    flags = ["--data-parallel-size", "5", "--resources-per-shard", '{"GPU": 1}']
    pool = check_command(submitted(tmp_path, "model", "/in put", "/out", *flags))
    assert (pool.data_parallel_size, pool.resources_per_shard) == (5, {"GPU": 1})


@pytest.mark.parametrize(
    ("flags", "error"),
    [
        ("--tensor-parallel 2", typer.TyperException),
        ("--device abacus", InvalidParameterError),
        ("--top-p 2", InvalidParameterError),
    ],
)
def test_the_command_check_finds_a_mistake(flags, error):
    with pytest.raises(error):
        check_command(f"{manifest('RayJob')['spec']['entrypoint']} {flags}")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("samplepool.ray_serve:build_app", "build_app", "import_path"),
        ("route_prefix", "prefix", "would ignore"),
        ("min_replicas", "min_replica", "min_replica"),
        ("min_replicas: 1", "device: abacus", "abacus"),
    ],
)
def test_the_serve_config_check_finds_a_mistake(old, new, message):
    with pytest.raises(ValueError, match=message):
        check_serve_config(manifest("RayService", old, new)["spec"]["serveConfigV2"])


def test_the_launcher_file_fits_rays_schema():
    config = yaml.safe_load((DEPLOY / "ray-cluster.yaml").read_text())
    validate_config(prepare_config(config))
    with pytest.raises(jsonschema.ValidationError, match="setup_command"):
        validate_config(prepare_config(config | {"setup_command": []}))
