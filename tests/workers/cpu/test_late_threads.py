from local_shards import LocalShards

from samplepool.workers.cpu.kernels.instructions import SORT


def test_no_layer_overwrites_the_sorting_that_a_late_thread_counts_its_tasks_by(tiny_model):
    """That thread would otherwise wait for ever, for tasks that never were."""
    program = LocalShards(tiny_model("gpt_oss")).runners[0]._backend._program[:, 0]
    first, second = program["sorting"][program["kind"] == SORT]
    assert first != second
