"""What a trainer would hand to a pool: changed models, and adapters made by PEFT."""

import copy
import shutil

import peft
import torch
from models import load


def retrained(folder, seed, dtype="auto"):
    """The model in `folder`, with other values in every tensor."""
    model = load(folder, dtype)
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for _, parameter in sorted(model.named_parameters()):
            parameter *= 0.5 + torch.rand(parameter.shape, generator=generator)
    return model.eval()


def save_like(model, original, folder):
    """Save it with the other files of `original`, and return the folder."""
    shutil.copytree(original, folder, ignore=shutil.ignore_patterns("*.safetensors*"))
    model.save_pretrained(folder)
    return folder


def trained_adapter(base, seed, **options):
    """A PEFT model over a float32 copy of `base`, which is a model or a folder."""
    if not isinstance(base, torch.nn.Module):
        base = load(base, torch.float32)  # A cast would keep buffers that 16 bits had rounded.
    options = {"r": 4, "lora_alpha": 8, "target_modules": "all-linear", **options}
    config = peft.LoraConfig(task_type="CAUSAL_LM", **options)
    model = peft.get_peft_model(copy.deepcopy(base).float(), config)
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for name, parameter in sorted(model.named_parameters()):
            noise = torch.randn(parameter.shape, generator=generator)
            if "lora_" in name:
                parameter.copy_(0.08 * noise)
            elif parameter.requires_grad:
                parameter += 0.05 * noise
    return model.eval()


def bits(results):
    """Each choice's tokens and logprobs."""
    return [
        (output.token_ids, output.logprobs, output.finish_reason)
        for result in results
        for output in result.outputs
    ]
