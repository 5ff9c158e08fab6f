"""Admission knows a chat's answer, a text of its own, from one that continues its prompt."""

import json

import pytest
from text_tokenizers import pretrained

from samplepool import SamplingParams
from samplepool.cluster.config import PoolConfig
from samplepool.cluster.messages import Progress
from samplepool.cluster.model.description import ModelDescription
from samplepool.cluster.model.fingerprints import Fingerprints
from samplepool.cluster.model.prompts import Chat
from samplepool.cluster.requests.admission import Admission
from samplepool.cluster.requests.rules import AdmissionRules
from samplepool.testing import make_tiny_model

MESSAGES = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "the"}]


@pytest.fixture(scope="module")
def admission(tmp_path_factory):
    folder = make_tiny_model(tmp_path_factory.mktemp("model"))
    tokenizer = pretrained("llama-2")
    tokenizer.save_pretrained(folder)
    path = folder / "config.json"  # No weights are loaded, so they need not fit.
    path.write_text(json.dumps(json.loads(path.read_text()) | {"vocab_size": len(tokenizer)}))
    config = PoolConfig(device="cpu")
    model = ModelDescription(str(folder), config)
    admission = Admission(
        AdmissionRules.of(model, 256, Fingerprints([("cpu", config)], str), seed=0)
    )
    yield admission
    admission.close()


@pytest.mark.parametrize(
    ("prompt", "text"),
    [
        (Chat(MESSAGES[:1]), "Hi"),
        (Chat(MESSAGES, {"continue_final_message": True}), " Hi"),
        ("the", " Hi"),
    ],
)
def test_only_a_new_message_loses_its_leading_space(admission, prompt, text):
    [choice] = admission.admit(prompt, SamplingParams(max_tokens=1), None).choices
    choice.start_on(row=0, epoch=0)
    choice.accept(0, Progress(0, 0, pretrained("llama-2").encode("Hi", add_special_tokens=False)))
    assert choice.take_output().text == text
