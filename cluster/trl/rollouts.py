"""One round of a GRPOTrainer's sampling: push its policy, seed each prompt, check the results."""

from typing import Any

from samplepool.cluster.errors import PoolError
from samplepool.cluster.outputs import CompletionOutput, RequestOutput
from samplepool.cluster.pool import Pool
from samplepool.cluster.requests.admission import derive_seed
from samplepool.cluster.trl.settings import refuse_unsupported, sampling_params_of
from samplepool.cluster.trl.weights import PolicySync


class _Seeds:
    """Each comes from the trainer's seed, the step, and the completion's place in that step.

    Training and evaluation count their places apart, so that evaluating changes no later rollout.
    Checkpoints lie between steps, so a resumed run needs nothing of the count.
    """

    def __init__(self, mode: str) -> None:
        self._mode = mode
        self._loop: object = None
        self._step = -1
        self._taken = 0

    def take(self, count: int, seed: int, step: int, loop: object) -> list[int]:
        """`loop` is an object that is new in each call of the trainer's `train` or `evaluate`."""
        if loop is not self._loop or step != self._step:
            self._loop = loop
            self._step = step
            self._taken = 0
        places = range(self._taken, self._taken + count)
        self._taken += count
        return [derive_seed(seed, f"trl:{self._mode}:{step}:{place}") for place in places]


class Rollouts:
    """See `samplepool.trl.rollout_func`. It lives in the trainer's main process."""

    def __init__(self, pool: Pool, sleep_level: int) -> None:
        self._pool = pool
        self._sleep_level = sleep_level
        self._policy = PolicySync(pool)
        self._train_seeds = _Seeds("train")
        self._eval_seeds = _Seeds("eval")

    def sample(self, prompts: list[Any], trainer: Any) -> dict[str, Any]:
        """One completion for each prompt: TRL has already repeated them `num_generations` times."""
        refuse_unsupported(trainer, prompts)
        shared = sampling_params_of(trainer)
        prompt_ids, _, _ = trainer._tokenize_prompts(prompts)

        model = trainer.accelerator.unwrap_model(trainer.model, keep_torch_compile=False)
        self._policy.push(model, trainer.state.global_step)
        params = [
            shared.model_copy(update={"seed": seed, "lora": self._policy.lora})
            for seed in self._seeds(len(prompts), trainer)
        ]
        if self._sleep_level:
            self._pool.wake_up()
        results = self._pool.generate([{"prompt_token_ids": ids} for ids in prompt_ids], params)
        outputs = [self._checked(result, index) for index, result in enumerate(results)]
        if self._sleep_level:
            self._pool.sleep(self._sleep_level)
        return {
            "prompt_ids": prompt_ids,
            "completion_ids": [output.token_ids for output in outputs],
            "logprobs": [_drawn_logprobs(output) for output in outputs],
        }

    def _seeds(self, count: int, trainer: Any) -> list[int]:
        seed = trainer.args.seed
        step = trainer.state.global_step
        if trainer.model.training:
            return self._train_seeds.take(count, seed, step, trainer.state)
        return self._eval_seeds.take(count, seed, step, trainer.callback_handler.eval_dataloader)

    def _checked(self, result: RequestOutput, index: int) -> CompletionOutput:
        """TRL would take a completion that was cut short for a whole one, and learn from it."""
        [output] = result.outputs
        subject = f"the rollout of the prompt at index {index}"
        if result.error:
            raise PoolError(f"{subject} failed with {result.error.code}: {result.error.message}")
        if output.finish_reason == "abort":
            raise PoolError(f"{subject} was aborted")
        if not self._policy.made(result):
            raise PoolError(f"another caller changed the pool's weights during {subject}")
        return output


def _drawn_logprobs(output: CompletionOutput) -> list[float]:
    positions = zip(output.token_ids, output.logprobs or [], strict=True)
    return [logprobs[token].logprob for token, logprobs in positions]
