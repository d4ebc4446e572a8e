"""The ranks of a run, and work that they must agree on."""

import os
import traceback
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import TypeVar

import torch
from accelerate import Accelerator, DistributedDataParallelKwargs, InitProcessGroupKwargs
from accelerate.utils import gather_object

from prism_infer import PrismError
from prism_infer.internal import pick_dtype, summary
from prism_rewards import RewardError
from prism_train.ranks.interrupts import Interrupts
from prism_train.settings.config import TrainConfig

SHARED_ERRORS = (PrismError, RewardError, KeyboardInterrupt)  # every rank raises these at the same point

_T = TypeVar("_T")


class Cluster:
    def __init__(self, config: TrainConfig) -> None:
        launcher_deepspeed = os.environ.pop("ACCELERATE_USE_DEEPSPEED", "").lower() == "true"
        if launcher_deepspeed and config.distributed == "ddp":
            raise PrismError("accelerate's DeepSpeed settings are not read; set distributed: zero1, zero2 or zero3")
        if os.environ.get("ACCELERATE_USE_FSDP", "").lower() == "true":
            raise PrismError("FSDP is not supported; launch without it and set distributed: zero3")
        # Ranks wait for each other's rewards, retries included, and must outlast one that times out to save the run.
        patience = InitProcessGroupKwargs(timeout=timedelta(hours=1, seconds=20 * config.reward_timeout_s))
        self.accelerator = Accelerator(
            cpu=config.use_cpu or not torch.cuda.is_available(),
            mixed_precision="no",  # the learner sets precision itself
            log_with=config.trackers or None,
            project_dir=config.output_dir,
            kwargs_handlers=[DistributedDataParallelKwargs(broadcast_buffers=False), patience],
        )
        self.rank: int = self.accelerator.process_index
        self.size: int = self.accelerator.num_processes
        self.device: torch.device = self.accelerator.device
        self.dtype = pick_dtype(config.dtype, self.device)
        self.is_main = self.rank == 0
        self.interrupts = Interrupts()
        assert self.size == int(os.environ.get("WORLD_SIZE", "1")), "accelerate did not see the launcher's ranks"
        if config.distributed != "ddp" and not torch.distributed.is_initialized():
            raise PrismError(f"{config.distributed} needs 2 or more ranks: use torchrun, or set distributed: ddp")
        if config.prompts_per_step % self.size:
            raise PrismError(f"prompts_per_step={config.prompts_per_step} must be a multiple of the {self.size} ranks")
        if config.prompts_per_update % self.size:
            whole = config.num_generations * self.size
            raise PrismError(f"mini_batch_size must be a multiple of {whole}, a whole group for each of the ranks")

    def share(self, items: Sequence[_T]) -> Sequence[_T]:
        """This rank's consecutive part."""
        return items[len(items) * self.rank // self.size : len(items) * (self.rank + 1) // self.size]

    def gather(self, item: _T) -> list[_T]:
        return list(gather_object([item]))

    def sum(self, values: torch.Tensor) -> torch.Tensor:
        return self.accelerator.reduce(values, "sum")

    def together(self, work: Callable[[], _T]) -> list[_T]:
        """Every rank's result. If one fails or is interrupted, all raise one of `SHARED_ERRORS`."""
        result, failure = None, None
        try:
            result = work()
        except SHARED_ERRORS as error:
            failure = error
        except Exception as error:
            if self.size == 1:
                raise
            traceback.print_exc()
            failure = PrismError(f"rank {self.rank} failed: {type(error).__name__}: {summary(error)}")
        sendable = None if failure is None else type(failure)(str(failure))  # a cause may not pickle
        outcomes = self.gather((result, sendable))
        for error_seen in (failure, *(shared for _, shared in outcomes)):
            if error_seen is not None:
                raise error_seen
        return [result for result, _ in outcomes]  # type: ignore[misc]

    def on_main(self, work: Callable[[], _T]) -> _T:
        """The main rank's result, which the others wait for."""
        return self.together(lambda: work() if self.is_main else None)[0]  # type: ignore[return-value]
