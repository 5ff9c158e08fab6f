import shutil
import subprocess
from pathlib import Path

import pytest
import yaml

FOLDER = Path(__file__).parents[2] / "deploy/prometheus"
[GROUP] = yaml.safe_load((FOLDER / "alerts.yml").read_text())["groups"]
each_rule = pytest.mark.parametrize("rule", GROUP["rules"], ids=lambda rule: rule["alert"])
needs_promtool = pytest.mark.skipif(
    not shutil.which("promtool"), reason="promtool is not installed"
)


def promtool(*arguments):
    return subprocess.run(["promtool", *arguments], capture_output=True, text=True)


@needs_promtool
@pytest.mark.parametrize(
    ("command", "file"),
    [
        ("check config", "prometheus.yml"),
        ("check rules --lint-fatal", "alerts.yml"),
        ("test rules", "alerts_test.yml"),
    ],
)
def test_promtool_accepts(command, file):
    result = promtool(*command.split(), FOLDER / file)
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.slow
@needs_promtool
@each_rule
@pytest.mark.parametrize("broken", ["({}) unless on () vector(1)", "({}) or vector(1)"])
def test_the_unit_tests_notice_a_rule_that_never_or_always_fires(rule, broken, tmp_path):
    rules = [x | {"expr": broken.format(x["expr"])} if x is rule else x for x in GROUP["rules"]]
    (tmp_path / "alerts.yml").write_text(yaml.safe_dump({"groups": [GROUP | {"rules": rules}]}))
    result = promtool("test", "rules", shutil.copy(FOLDER / "alerts_test.yml", tmp_path))
    assert result.returncode == 1
    assert f'alertname="{rule["alert"]}"' in result.stdout + result.stderr


@each_rule
def test_an_alert_names_its_pool_and_says_what_to_do(rule):
    assert "{{ $labels.pool }}" in rule["annotations"]["summary"]
    assert rule["annotations"]["action"]
    assert f"`{rule['alert']}`" in (FOLDER.parents[1] / "docs/metrics.md").read_text()
