"""A program that was written against a release keeps working. record.py made the lists."""

from pathlib import Path

import public_surface
import pytest

RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/names.txt"))


@pytest.mark.parametrize("release", RELEASES, ids=lambda folder: folder.name)
def test_every_released_name_argument_default_and_flag_is_still_there(release):
    released = set((release / "names.txt").read_text().splitlines())
    assert "samplepool:Pool.generate(prompts) at 1" in released
    present = public_surface.python_names() | public_surface.command_line_flags()
    assert sorted(released - present) == []
