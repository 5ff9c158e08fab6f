"""GRPO with TRL, on rollouts from a pool: teach a small model to answer with digits.

python examples/grpo.py [--lora]
"""

import argparse
import tempfile

from datasets import Dataset
from peft import LoraConfig
from trl import GRPOConfig, GRPOTrainer

from samplepool import Pool
from samplepool.trl import rollout_func

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
THINGS = ["cats", "books", "stars", "trees", "boats", "keys", "birds", "coins"]


def share_of_digits(completions: list[str], **_: object) -> list[float]:
    return [sum(map(str.isdigit, text)) / max(len(text), 1) for text in completions]


def make_trainer(pool: Pool, folder: str, lora: bool, steps: int) -> GRPOTrainer:
    prompts = [f"Q: How many {things} are there?\nA:" for things in THINGS]
    config = GRPOConfig(
        output_dir=folder,
        max_steps=steps,
        learning_rate=2e-3 if lora else 5e-5,
        lr_scheduler_type="constant",
        per_device_train_batch_size=16,
        num_generations=8,
        max_completion_length=6,
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
    )
    adapter = LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", task_type="CAUSAL_LM")
    return GRPOTrainer(
        model=MODEL,
        args=config,
        train_dataset=Dataset.from_dict({"prompt": prompts}),
        reward_funcs=share_of_digits,
        peft_config=adapter if lora else None,
        rollout_func=rollout_func(pool),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lora", action="store_true", help="train an adapter")
    parser.add_argument("--steps", type=int, default=10)
    args = parser.parse_args()

    with (
        Pool(MODEL, device="cpu", max_loras=int(args.lora)) as pool,
        tempfile.TemporaryDirectory() as folder,
    ):
        trainer = make_trainer(pool, folder, args.lora, args.steps)
        trainer.train()
    for entry in trainer.state.log_history:
        if "reward" in entry:
            print(f"step {entry['step']:2}  reward {entry['reward']:.3f}")


if __name__ == "__main__":
    main()
