"""Stepping and saving the backbone: plain PyTorch (one process or DDP), or DeepSpeed ZeRO."""

from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import patch_environment
from torch import Tensor, nn

from prism_infer import PrismError
from prism_infer.internal import folds
from prism_train.ranks.cluster import Cluster
from prism_train.settings.config import TrainConfig

_NOMINAL_SLICES = 2  # DeepSpeed divides the loss by it, and with 1 it may not accumulate at all


def make_optimizer(parameters: Iterable[Any], config: TrainConfig, *, weight_decay: float) -> torch.optim.Optimizer:
    """The learner sets the rate before each step."""
    if config.optim == "sgd":
        return torch.optim.SGD(parameters, weight_decay=weight_decay)
    moments: dict[str, Any] = {"betas": (config.adam_beta1, config.adam_beta2), "eps": config.adam_epsilon}
    return torch.optim.AdamW(
        parameters, **moments, weight_decay=weight_decay, fused=config.distributed == "ddp" or None
    )


def trainable(module: nn.Module) -> dict[str, nn.Parameter]:
    return {name: parameter for name, parameter in module.named_parameters() if parameter.requires_grad}


def parameter_groups(module: nn.Module) -> list[dict[str, Any]]:
    """The backbone's, and then any rewards' adapters, which have their own rate."""
    named = trainable(module).items()
    groups = [[p for name, p in named if name.startswith("blender.") == adapters] for adapters in (False, True)]
    return [{"params": group} for group in groups if group]


class TorchBackend:
    """`loss_scale` undoes the averaging over ranks, so that gradients are those of the summed loss."""

    def __init__(self, module: nn.Module, config: TrainConfig, cluster: Cluster) -> None:
        self._cluster, self._max_norm = cluster, config.max_grad_norm or torch.inf
        self._parameters = trainable(module.to(cluster.device))
        # A text batch leaves out the vision part of a multimodal model, for one.
        model: Any = module.get_submodule("model")
        multimodal = model.config.get_text_config() is not model.config
        cluster.accelerator.ddp_handler.find_unused_parameters = multimodal or not folds(model)
        self.module = cluster.accelerator.prepare_model(module) if cluster.size > 1 else module
        self.optimizer = make_optimizer(parameter_groups(module), config, weight_decay=config.weight_decay)
        self.loss_scale = cluster.size

    def accumulating(self, last: bool) -> AbstractContextManager[Any]:
        return nullcontext() if last else self._cluster.accelerator.no_sync(self.module)

    def backward(self, loss: Tensor, last: bool) -> None:
        loss.backward()

    def step(self) -> float:
        """Returns the gradient's norm before clipping."""
        norm = nn.utils.clip_grad_norm_(self._parameters.values(), self._max_norm)
        if norm.isfinite():
            self.optimizer.step()
        self.optimizer.zero_grad()
        return norm.item()

    def gathered(self, parameters: Iterable[Tensor]) -> AbstractContextManager[Any]:
        return nullcontext()

    def save(self, folder: Path) -> None:
        if self._cluster.is_main:
            torch.save(self.state_dict(), folder / "backbone.pt")

    def load(self, folder: Path) -> None:
        self.load_state_dict(torch.load(folder / "backbone.pt", map_location="cpu", weights_only=True))

    def state_dict(self) -> dict[str, Any]:
        weights = {name: parameter.detach() for name, parameter in self._parameters.items()}
        return {"weights": weights, "optimizer": self.optimizer.state_dict()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name, parameter in self._parameters.items():
            parameter.data.copy_(state["weights"][name])
        self.optimizer.load_state_dict(state["optimizer"])


class ZeroBackend:
    """The same interface on a DeepSpeed engine, which is told where each update ends, since their slices vary."""

    def __init__(self, module: nn.Module, config: TrainConfig, cluster: Cluster) -> None:
        try:
            import deepspeed
        except ImportError as error:
            raise PrismError(
                f"{config.distributed} needs DeepSpeed: install prism-train's extra [deepspeed]"
            ) from error
        if cluster.device.type == "cpu":  # or it compiles a shared-memory operator at start-up
            deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
        self._zero, stage = deepspeed.zero, int(config.distributed[-1])
        buffers = {name: buffer.to(cluster.device, copy=True) for name, buffer in module.named_buffers()}
        self.module, self.optimizer, _, _ = deepspeed.initialize(
            model=module,
            optimizer=make_optimizer(parameter_groups(module), config, weight_decay=config.weight_decay),
            config={
                "train_micro_batch_size_per_gpu": 1,
                "gradient_accumulation_steps": _NOMINAL_SLICES,
                "gradient_clipping": config.max_grad_norm,  # 1.0 if left out
                "bf16": {"enabled": cluster.dtype == torch.bfloat16},
                "data_types": {"grad_accum_dtype": "fp32"} if stage > 1 else {},
                "zero_optimization": {"stage": stage, **self._sizes(module)},
                "zero_allow_untested_optimizer": True,
                "steps_per_print": 1 << 62,
            },
        )
        assert self.module.zero_optimization_stage() == stage
        for name, buffer in buffers.items():  # bf16 mode rounds the rotary frequencies, which shifts far positions
            owner, _, attribute = name.rpartition(".")
            setattr(module.get_submodule(owner), attribute, buffer)
        self.loss_scale = cluster.size * _NOMINAL_SLICES

    @staticmethod
    def _sizes(module: nn.Module) -> dict[str, int]:
        """DeepSpeed's defaults are gigabytes whatever the model; these follow its size, as transformers' do."""
        width = module.get_submodule("model").config.get_text_config().hidden_size  # type: ignore[operator,union-attr]
        bucket = min(500_000_000, 16 * width * width)
        return {
            "reduce_bucket_size": bucket,
            "stage3_prefetch_bucket_size": bucket // 16,
            "stage3_param_persistence_threshold": 10 * width,
        }

    def accumulating(self, last: bool) -> AbstractContextManager[Any]:
        self.module.set_gradient_accumulation_boundary(last)
        return nullcontext()

    def backward(self, loss: Tensor, last: bool) -> None:
        self.module.backward(loss)
        if not last:
            self.module.step()  # only counts the micro-batch

    def step(self) -> float:
        self.module.step()
        return float(self.module.get_global_grad_norm() or 0)

    def gathered(self, parameters: Iterable[Tensor]) -> AbstractContextManager[Any]:
        return self._zero.GatheredParameters(list(parameters))

    def save(self, folder: Path) -> None:
        self.module.save_checkpoint(folder, tag="deepspeed", save_latest=False, exclude_frozen_parameters=True)

    def load(self, folder: Path) -> None:
        """DeepSpeed's files are pickles, from which nothing is built but tensors and its own plain records."""
        from deepspeed.runtime.fp16.loss_scaler import LossScaler
        from deepspeed.runtime.zero.config import ZeroStageEnum
        from deepspeed.utils.tensor_fragment import fragment_address

        records: list[Any] = [LossScaler, ZeroStageEnum, fragment_address]
        with patch_environment(TORCH_FORCE_WEIGHTS_ONLY_LOAD="1"), torch.serialization.safe_globals(records):
            loaded, _ = self.module.load_checkpoint(folder, tag="deepspeed", load_module_strict=False)
        if loaded is None:
            raise FileNotFoundError(f"no DeepSpeed state in {folder}")
