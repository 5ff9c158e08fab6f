"""What bounds a replica's steps and its cache."""

from collections.abc import Sequence
from dataclasses import dataclass

from samplepool.cluster.driver.draft_policy import DraftModelLimits
from samplepool.cluster.driver.speculation import PromptLookup
from samplepool.workers.messages import ShardInfo, ShardSpec


@dataclass(frozen=True, kw_only=True)
class SchedulerLimits:
    max_rows: int  # These three are for one step.
    max_tokens: int
    max_logits: int
    block_size: int  # See `ShardInfo` for these five.
    num_blocks: int
    window: int | None = None
    num_window_blocks: int = 0
    num_states: int = 0
    prefix_caching: bool = False
    speculation: PromptLookup | DraftModelLimits | None = None
    stages: int = 1

    @classmethod
    def of_shards(
        cls,
        spec: ShardSpec,
        infos: Sequence[ShardInfo],
        *,
        prefix_caching: bool = False,
        speculation: PromptLookup | DraftModelLimits | None = None,
    ) -> "SchedulerLimits":
        """Each pool has the size of the smallest, among the shards of all stages that have one."""
        windowed = [info for info in infos if info.window]
        return cls(
            max_rows=spec.max_num_seqs,
            max_tokens=spec.max_num_batched_tokens,
            max_logits=spec.max_logits,
            block_size=infos[0].block_size,
            num_blocks=min(info.num_blocks for info in infos),
            window=windowed[0].window if windowed else None,
            num_window_blocks=min((info.num_window_blocks for info in windowed), default=0),
            num_states=min((info.num_states for info in infos if info.num_states), default=0),
            prefix_caching=prefix_caching,
            speculation=speculation,
            stages=spec.stages,
        )
