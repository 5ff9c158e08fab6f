"""How far each arithmetic, and llama.cpp's, moves a model's distributions from float32.

The text is Python's own help, and the reference is transformers. The variable MODEL chooses the
model. The exit status is 1 if one of our quantizations is further off than llama.cpp's like one.
"""

import subprocess
import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from engines import ARITHMETICS, CORES, MODEL, PEERS, load_gguf

TOPICS = "assignment", "calls", "class", "import"
LENGTH = 256  # Tokens of each topic.
PEER_OF = {"bfloat16": "bf16", "int8": "q8_0", "int4": "q4_0"}


def texts():
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    return np.array([tokenizer.encode(topics[name])[:LENGTH] for name in TOPICS], np.int32)


def transformers_logits(tokens):
    import torch
    from transformers import AutoModelForCausalLM

    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    with torch.no_grad():
        return np.vstack([model(torch.tensor(row[None])).logits[0] for row in tokens])


def our_logits(tokens, options):
    """Straight from a shard, since a pool reports only the likeliest tokens."""
    from samplepool.workers.backend import FlatBatch
    from samplepool.workers.messages import ShardSpec
    from samplepool.workers.registry import load_shard
    from samplepool.workers.weights.checkpoint import locate_weights

    names = "max_model_len", "max_num_seqs", "max_num_batched_tokens", "kv_cache_tokens"
    limits = dict.fromkeys(names, LENGTH)
    folder = str(locate_weights(MODEL, None))
    spec = ShardSpec(model=folder, folder=folder, threads=CORES, **limits, **options)
    runner = load_shard(spec, 0, None, 0)
    positions = np.arange(LENGTH, dtype=np.int32)
    fields = {"positions": positions, "sampled": positions, "slots": np.zeros_like(positions)}
    blocks = np.arange(1, runner.info.num_blocks, dtype=np.int32)[None]
    batches = (FlatBatch(token_ids=row, block_tables=blocks, **fields) for row in tokens)
    return np.vstack([runner._backend.execute(batch).copy() for batch in batches])


def llama_cpp_logits(tokens, weights):
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "array.npy")
        np.save(file, tokens)
        subprocess.run([PEERS / "bin/python", __file__, weights, file], check=True)
        return np.load(file)


def run_llama_cpp(weights, file):
    """In the peers' environment: replace the tokens in the file by their logits."""
    import llama_cpp as llama

    model = load_gguf(weights)
    options = llama.llama_context_default_params()
    options.n_threads = options.n_threads_batch = CORES
    context = llama.llama_init_from_model(model, options)
    shape = LENGTH, llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model))
    batch = llama.llama_batch_init(LENGTH, 0, 1)
    batch.n_tokens = LENGTH
    logits = []
    for row in np.load(file):
        for at, token in enumerate(row):
            batch.token[at] = token
            batch.pos[at] = at
            batch.logits[at] = True
            batch.n_seq_id[at] = 1
            batch.seq_id[at][0] = 0
        llama.llama_memory_clear(llama.llama_get_memory(context), False)
        assert llama.llama_decode(context, batch) == 0
        logits.append(np.ctypeslib.as_array(llama.llama_get_logits(context), shape).copy())
    np.save(file, np.vstack(logits))


def log_softmax(logits):
    shifted = logits.astype(np.float64) - logits.max(1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(1, keepdims=True))


def report(name, reference, logits):
    """Returns the mean divergence."""
    divergence = (np.exp(reference) * (reference - log_softmax(logits))).sum(1).mean()
    agreement = (reference.argmax(1) == logits.argmax(1)).mean()
    print(f"| {name} | {divergence:.2g} | {agreement:.1%} |", flush=True)
    return divergence


def main():
    tokens = texts()
    reference = log_softmax(transformers_logits(tokens))
    print("| Setting | Mean KL divergence | Same likeliest token |\n|---|---|---|")
    is_missed = False
    for name, options in ARITHMETICS.items():
        ours = report(name, reference, our_logits(tokens, options))
        if peer := PEER_OF.get(name):
            theirs = report(f"llama.cpp {peer}", reference, llama_cpp_logits(tokens, peer))
            is_missed |= "quantization" in options and bool(ours > theirs)
    return is_missed


if __name__ == "__main__":
    sys.exit(run_llama_cpp(*sys.argv[1:]) if sys.argv[1:] else main())
