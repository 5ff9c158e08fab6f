"""Architectures, each written once over the operations in ops.py."""

from samplepool.workers.models.outline import Outline
from samplepool.workers.models.supported import architecture_for

__all__ = ["Outline", "architecture_for"]
