"""samplepool check"""

from typing import Annotated

import typer

from samplepool.cluster.checks.findings import Finding
from samplepool.cluster.errors import PoolError
from samplepool.commands.common import stderr


def check(
    device: Annotated[str, typer.Option(help="auto, cpu, cuda, tpu, xla or reference.")] = "auto",
    address: Annotated[
        str | None, typer.Option(envvar="RAY_ADDRESS", help="Check every node of this Ray cluster.")
    ] = None,
) -> None:
    """Check the samplers, and the model kernels of GPUs and TPUs, here or on a cluster."""
    from samplepool.cluster.checks.devices import check_cluster, check_here

    with stderr.status("Checking (the first run also compiles kernels)"):
        nodes = dict(check_cluster(address, device)) if address else {"local": check_here(device)}
    failures = 0
    for node, findings in nodes.items():
        for checked, cases in findings.items():
            _show(f"{node}, {checked}", cases)
            failures += sum(bool(finding.problem) for finding in cases)
    if failures:
        raise PoolError(f"{failures} cases failed, so tokens may differ from other machines'")


def _show(title: str, cases: list[Finding]) -> None:
    passed = sum(not (finding.problem or finding.skipped) for finding in cases)
    print(f"{title}: {passed} of {len(cases)} cases pass")
    for finding in cases:
        if finding.problem:
            print(f"  FAILED {finding.case}: {finding.problem}")
        elif finding.skipped:
            print(f"  SKIPPED {finding.case}: {finding.skipped}")
