"""samplepool check"""

from typing import Annotated

import typer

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
        for sampler, verdicts in findings.items():
            failed = [verdict for verdict in verdicts if verdict.problem]
            print(f"{node}, {sampler}: {len(verdicts) - len(failed)} of {len(verdicts)} cases pass")
            for verdict in failed:
                print(f"  FAILED {verdict.case}: {verdict.problem}")
            failures += len(failed)
    if failures:
        raise PoolError(f"{failures} cases failed, so tokens may differ from other machines'")
