"""Read the NCCL id that vLLM's trainer leaves in its TCPStore as a pickle, without loading it."""

import pickletools

ID_BYTES = 128
STORE_KEY = "broadcast_from/0/0"  # The first object that rank 0 of a StatelessProcessGroup sends.

_MAX_PICKLE_BYTES = 1024


def parse(pickled: bytes) -> bytes:
    """`pickletools` only lists the instructions. Raises ValueError for any other object."""
    try:
        operands = [operand for _, operand, _ in pickletools.genops(pickled[:_MAX_PICKLE_BYTES])]
    except ValueError:
        operands = []
    found = [operand for operand in operands if isinstance(operand, bytes)]
    if "ncclUniqueId" not in operands or list(map(len, found)) != [ID_BYTES]:
        raise ValueError("the trainer's store holds something other than vLLM's NCCL id")
    return found[0]
