"""A job's whole input: one file, or those of a folder or a glob, one after another."""

import glob
import hashlib
import json
import logging
import os
import posixpath
import re
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from samplepool.cluster.jobs.file_store import describe_error, open_store
from samplepool.cluster.jobs.inputs import formats
from samplepool.cluster.jobs.inputs.entries import InputEntry
from samplepool.cluster.jobs.inputs.input_file import InputFile, InputSpec
from samplepool.cluster.limits import allow_many_open_files
from samplepool.sampling.errors import InvalidParameterError
from samplepool.workers.weights.checkpoint import list_briefly

logger = logging.getLogger("samplepool")

# What tools leave beside their data, such as _SUCCESS, and the folders of jobs.
_NOT_DATA = re.compile(r"(^|/)([._]|~\$)|\.job/")


class InputFiles:
    """It takes what `InputFile` does, and the job's `output`, which may lie among the inputs."""

    def __init__(
        self,
        given: InputSpec,
        cleanup: ExitStack,
        begun_with: Mapping[str, Any] | None,
        output: str,
    ) -> None:
        names = _expand(given, output)
        if len(names) > 1:
            allow_many_open_files()
        # By each one's path within the folder, which is empty if the input is just one file.
        self.files = {
            path: InputFile(replace(given, name=name), cleanup, begun_with)
            for path, name in names.items()
        }
        self.total = sum(file.total for file in self.files.values())
        self.notes = {note for file in self.files.values() for note in file.notes}
        self.format = self._one_format(given)
        self.identity = self.files[""].identity if "" in self.files else self._joint_identity()
        if "" not in self.files:
            self.notes.add(f"Files read, in this order: {list_briefly(list(self.files))}")

    def entries(self) -> Iterator[InputEntry]:
        """Each file's numbers go on from the last of the file before."""
        if "" in self.files:
            yield from self.files[""].entries()
            return
        last = 0
        for path, file in self.files.items():
            before = last
            for entry in file.entries():
                last = before + entry.number
                yield replace(entry, number=last, place=f"{entry.place} of {path}")

    def refuse_changed(self) -> None:
        for file in self.files.values():
            file.refuse_changed()

    def _one_format(self, given: InputSpec) -> str:
        """A README among the data must not become prompts."""
        found = {x.identity["input_format"]: path for path, x in self.files.items() if x.total}
        if len(found) > 1:
            kinds = " and ".join(f"{kind} ({path})" for kind, path in found.items())
            problem = f"{given.name} holds {kinds}; choose among them with a glob, in quotes"
            raise InvalidParameterError("input", problem)
        return str(next(iter(found), next(iter(self.files.values())).identity["input_format"]))

    def _joint_identity(self) -> dict[str, Any]:
        each = {path: file.identity for path, file in self.files.items()}
        digest = hashlib.sha256(json.dumps(each).encode()).hexdigest()
        return {
            "input": f"{len(each)} files, sha256:{digest}",
            "input_reading": max(own.get("input_reading", 1) for own in each.values()),
        }


def _expand(given: InputSpec, output: str) -> dict[str, str]:
    """The files' names, by their paths within the folder, in the order of those."""
    store, path = open_store("input", given.name)
    is_url = re.match("https?://", given.name)  # Its `?` starts a query, and it has no folders.
    try:
        is_folder = not is_url and store.is_folder(path)
        is_glob = not is_url and re.search(r"[*?\[]", given.name) and not store.exists(path)
        if not (is_folder or is_glob):
            return {"": given.name}
        # Only the name is a pattern, and not the working folder that has been put before it.
        here = path.removesuffix(given.name) if path.endswith(given.name) else ""
        pattern = path[len(here) :]
        found = (
            store.files_in(path) if is_folder else store.files_matching(glob.escape(here) + pattern)
        )
    except OSError as error:
        problem = f"cannot list {given.name}: {describe_error(error)}"
        raise InvalidParameterError("input", problem) from None
    root = path if is_folder else posixpath.dirname(here + re.split(r"[*?\[]", pattern)[0])
    own_output = posixpath.normpath(open_store("output", output)[1])
    names = {}
    skipped = []
    for one in sorted(found):
        relative = os.path.relpath(one, root)
        if _NOT_DATA.search(relative) or posixpath.normpath(one) == own_output:
            continue
        if is_folder and not (given.format or formats.has_known_suffix(one)):
            skipped.append(relative)
        else:
            names[relative] = store.name_of(one)
    if skipped:
        advice = "--input-format reads files of any name, and links to folders are not followed"
        logger.warning("Skipping %s in %s; %s", list_briefly(skipped), given.name, advice)
    if not names:
        raise InvalidParameterError("input", f"{given.name} has no files of requests")
    return names
