from samplepool import SamplingParams
from samplepool.cluster.messages import Progress
from samplepool.cluster.requests.admission import derive_seed
from samplepool.cluster.requests.state import RequestState


def test_a_token_counts_once_and_only_in_its_epoch():
    request = RequestState(
        request_id="r", prompt_token_ids=[1], params=SamplingParams(seed=1), seed=1, max_tokens=4
    )
    [choice] = request.choices
    choice.start_on(row=0, epoch=0)
    assert choice.accept(0, Progress(0, 0, [10])) == 1
    assert choice.accept(0, Progress(0, 0, [99])) == 0
    assert choice.accept(0, Progress(0, 2, [99])) == 0

    assert choice.start_on(row=1, epoch=1).request.output_token_ids == [10]
    assert choice.accept(0, Progress(0, 1, [99])) == 0
    assert choice.accept(1, Progress(1, 0, [10, 11, 12, 13, 99])) == 3
    assert (choice.token_ids, choice.finish_reason) == ([10, 11, 12, 13], "length")


def test_derived_seeds_never_change():
    assert derive_seed(0, "id:1") == 8449009965903576
    assert derive_seed(-5, "arrival:0") == derive_seed(2**64 - 5, "arrival:0") == 273674004984638
