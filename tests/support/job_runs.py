import json

from samplepool.cluster.jobs.inputs.input_file import InputSpec
from samplepool.cluster.jobs.job import Job
from samplepool.cluster.pool import client_of


def run_job(pool, source, target, defaults=None, seed=None, on_progress=lambda _: None):
    with Job(InputSpec(str(source)), target, defaults or {}, seed) as job:
        return job.run(client_of(pool), on_progress)


def write_lines(path, entries):
    path.write_text("".join(f"{json.dumps(entry)}\n" for entry in entries))
    return path


def responses(content):
    """An output's lines, less the one field that tells when they were made."""
    entries = [json.loads(line) for line in content.splitlines()]
    for entry in entries:
        entry["response"]["body"].pop("created", None)
    return entries


def saved_numbers(target):
    parts = target.with_name(f"{target.name}.job").glob("part-*")
    lines = (line for part in parts for line in part.read_bytes().splitlines())
    return {int(json.loads(line)["id"].removeprefix("batch_req_")) for line in lines}


def stored_seed(target):
    return json.loads((target.with_name(f"{target.name}.job") / "job.json").read_text())["seed"]
