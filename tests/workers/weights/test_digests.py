"""A shard loads the pool's weights, or says what has changed before it loads any."""

import hashlib
import os
import shutil

import numpy as np
import pytest
from local_shards import LocalShards
from model_folders import describe, edit_json

from samplepool import InvalidParameterError
from samplepool.workers.weights.digests import digest_files
from samplepool.workers.weights.source import FolderSource

WEIGHTS = "model.safetensors"


@pytest.fixture
def folder(tiny_model, tmp_path):
    return shutil.copytree(tiny_model("llama"), tmp_path / "model")


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[-1] ^= 1
    path.write_bytes(content)


CHANGES = {
    "content differs": lambda folder: flip_a_bit(folder / WEIGHTS),
    "has 100 bytes": lambda folder: os.truncate(folder / WEIGHTS, 100),
    r"model\.safetensors .* is missing": lambda folder: (folder / WEIGHTS).unlink(),
    r"config\.json .* is missing": shutil.rmtree,
    r"config\.json .* bytes": lambda folder: edit_json(folder / "config.json", hidden_size=12),
}


@pytest.mark.parametrize("named", CHANGES)
def test_a_change_is_named_before_any_weight_is_read(named, folder, monkeypatch):
    known = digest_files(folder)
    CHANGES[named](folder)
    monkeypatch.delattr(FolderSource, "read")
    with pytest.raises(InvalidParameterError, match=named):
        LocalShards(folder, file_digests=known)


def test_a_single_file_that_takes_the_place_of_shards_is_noticed(folder, tiny_model, tmp_path):
    sharded = shutil.copytree(tiny_model("qwen3"), tmp_path / "sharded")
    known = digest_files(sharded)
    shutil.copy(folder / WEIGHTS, sharded)
    with pytest.raises(InvalidParameterError, match="list of weights differs"):
        LocalShards(sharded, file_digests=known)


def test_the_same_weights_may_be_saved_again(folder):
    known = digest_files(folder)
    flip_a_bit(folder / WEIGHTS)
    flip_a_bit(folder / WEIGHTS)
    LocalShards(folder, file_digests=known)


def test_weights_that_change_and_change_back_during_a_load_are_refused(folder, monkeypatch):
    os.utime(folder / WEIGHTS, (0, 0))
    known = digest_files(folder)
    read = FolderSource.read

    def read_other_bits(source, weight):
        if weight.name != "model.norm.weight":
            return read(source, weight)
        flip_a_bit(folder / WEIGHTS)
        values = read(source, weight)
        flip_a_bit(folder / WEIGHTS)
        return values

    monkeypatch.setattr(FolderSource, "read", read_other_bits)
    with pytest.raises(InvalidParameterError, match="written to as it loaded"):
        LocalShards(folder, file_digests=known)


def test_a_loaded_shard_no_longer_depends_on_its_files(folder):
    shards = LocalShards(folder)
    before = shards.prefill([5, 6, 7]).copy()
    (folder / WEIGHTS).write_bytes(b"")
    np.testing.assert_array_equal(shards.prefill([5, 6, 7]), before)


def move_into_blobs(folder, xet):
    """Lay the weights out as the hub's cache does. Returns their SHA-256."""
    digest = hashlib.sha256((folder / WEIGHTS).read_bytes()).hexdigest()
    blob = folder.parent / "blobs" / digest
    blob.parent.mkdir()
    (folder / WEIGHTS).rename(blob)
    (folder / WEIGHTS).symlink_to(f"../blobs/{digest}")
    if xet:
        (blob.parent / "ab").mkdir()
        blob.rename(blob.parent / "ab" / ("ab" * 32))
        blob.symlink_to(f"ab/{'ab' * 32}")
    return digest


@pytest.mark.parametrize("xet", [False, True])
def test_weights_in_the_hubs_cache_are_not_hashed_again(xet, folder, monkeypatch):
    digest = move_into_blobs(folder, xet)
    hashed = []
    file_digest = hashlib.file_digest
    monkeypatch.setattr(
        hashlib,
        "file_digest",
        lambda file, kind: hashed.append(file.name) or file_digest(file, kind),
    )
    assert digest_files(folder)[WEIGHTS].digest == digest
    assert hashed == [str(folder / "config.json")]


def test_weights_that_are_overwritten_through_the_caches_link_are_noticed(folder):
    move_into_blobs(folder, xet=False)
    os.utime(folder / WEIGHTS, (0, 0))
    known = digest_files(folder)
    flip_a_bit(folder / WEIGHTS)
    with pytest.raises(InvalidParameterError, match="content differs"):
        LocalShards(folder, file_digests=known)


def test_a_link_that_moves_on_to_a_newer_model_leaves_the_pool_with_its_own(folder, tiny_model):
    latest = folder.parent / "latest"
    latest.symlink_to(folder)
    model = describe(latest)
    latest.unlink()
    latest.symlink_to(tiny_model("gpt2"))
    spec = model.shard_spec(model.group_configs["0"], threads=1)
    LocalShards(spec.folder, file_digests=spec.file_digests)
