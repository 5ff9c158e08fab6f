"""Change a saved model's files as its users do, and see what a pool makes of them."""

import json
import logging

from samplepool.cluster.config import PoolConfig
from samplepool.cluster.model.description import ModelDescription


def edit_json(path, without=(), **changes):
    values = json.loads(path.read_text()) if path.exists() else {}
    kept = {key: value for key, value in values.items() if key not in without}
    path.write_text(json.dumps(kept | changes))


def describe(folder, **options):
    return ModelDescription(str(folder), PoolConfig(**options))


def warnings_for(folder, caplog, **options):
    caplog.clear()
    with caplog.at_level(logging.WARNING, "samplepool"):
        describe(folder, **options)
    return "\n".join(
        record.getMessage() for record in caplog.records if record.name == "samplepool"
    )
