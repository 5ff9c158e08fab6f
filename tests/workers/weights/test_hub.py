"""Models on a small stand-in for the hub, on loopback."""

import hashlib
import json
import shutil
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import huggingface_hub
import pytest
from model_folders import describe, edit_json

from samplepool import InvalidParameterError
from samplepool.workers.model_files import model_folder
from samplepool.workers.weights.checkpoint import locate_weights, read_json, weight_files

NAME = "someone/model"
COMMIT = "c" * 40


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        repository = self.server.repository
        path = unquote(urlsplit(self.path).path)
        name = path.partition(f"/resolve/{COMMIT}/")[2]
        if "/tree/" in path:
            files = (file for file in repository.rglob("*") if file.is_file())
            names = (str(file.relative_to(repository)) for file in files)
            tree = [{"type": "file", "path": name, "size": 1, "oid": "0"} for name in names]
            self.answer(json.dumps(tree).encode())
        elif name:
            self.answer((repository / name).read_bytes())
        else:
            self.answer(json.dumps({"id": NAME, "sha": COMMIT}).encode())

    do_HEAD = do_GET

    def answer(self, body):
        self.send_response(200)
        self.send_header("Content-Length", len(body))
        self.send_header("ETag", f'"{hashlib.sha256(body).hexdigest()}"')
        self.send_header("X-Repo-Commit", COMMIT)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def repository(tiny_model, tmp_path, monkeypatch):
    """The folder that the hub serves. It starts with a sharded model, and the cache empty."""
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.repository = shutil.copytree(tiny_model("qwen3"), tmp_path / "repository")
    threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
    endpoint = f"http://127.0.0.1:{server.server_port}"
    constants = huggingface_hub.constants
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    huggingface_hub.close_session()
    yield server.repository
    huggingface_hub.close_session()
    server.shutdown()
    server.server_close()


def files_in(folder):
    return {str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()}


def test_a_node_whose_cache_has_only_the_config_fetches_the_rest(repository, tmp_path):
    model = describe(NAME)
    spec = model.shard_spec(model.group_configs["0"], threads=1)
    shutil.rmtree(tmp_path / "cache")
    huggingface_hub.hf_hub_download(NAME, "config.json", revision=COMMIT)
    assert files_in(model_folder(spec)) == files_in(repository)


def test_a_start_that_fetches_nothing_draws_no_progress_bar(repository, capsys, monkeypatch):
    monkeypatch.setenv("TQDM_POSITION", "-1")  # The hub's switch for bars without a terminal.
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_PROGRESS_BARS", False)
    capsys.readouterr()
    describe(NAME)
    assert "Fetching" in capsys.readouterr().err
    describe(NAME)
    assert capsys.readouterr().err == ""


def test_exactly_the_files_that_are_read_are_fetched(repository):
    first = weight_files(repository)[0]
    moved = "parts/first[1].safetensors"
    (repository / "parts").mkdir()
    (repository / first).rename(repository / moved)
    index = repository / "model.safetensors.index.json"
    weight_map = read_json(index)["weight_map"]
    edit_json(index, weight_map={k: moved if v == first else v for k, v in weight_map.items()})
    (repository / "additional_chat_templates").mkdir()
    (repository / "additional_chat_templates/tool_use.jinja").write_text("tools")
    wanted = files_in(repository)
    for name in ("model.fp16.safetensors", "consolidated.safetensors", "parts/config.json"):
        (repository / name).write_text("unused")
    assert files_in(locate_weights(NAME, None)) == wanted


@pytest.mark.parametrize("name", ["model.safetensors", "model.fp16.safetensors", "ema.safetensors"])
def test_a_single_file_is_found_under_each_of_its_names(name, repository):
    if name != "model.safetensors":  # That one wins over the index.
        (repository / "model.safetensors.index.json").unlink()
    if name == "ema.safetensors":
        edit_json(repository / "config.json", transformers_weights=name)
    (repository / name).write_text("weights")
    assert [path.name for path in locate_weights(NAME, None).glob("*.safetensors")] == [name]


def test_a_shard_that_the_hub_lacks_is_named(repository):
    missing = weight_files(repository)[1]
    (repository / missing).unlink()
    with pytest.raises(InvalidParameterError, match=f"lacks {missing}"):
        describe(NAME)
