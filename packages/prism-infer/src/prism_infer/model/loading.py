"""Loading Hugging Face models and tokenizers, and choosing their device, dtype and attention."""

import copy
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import (
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)
from transformers.utils import cached_file, logging

from prism_infer.errors import PrismError, blame
from prism_infer.files import Location

Device = torch.device | str | None
DType = torch.dtype | str | None


def pick_device(device: Device) -> torch.device:
    with blame(f"cannot use device {device!r}"):
        return torch.empty(0, device=device or ("cuda" if torch.cuda.is_available() else "cpu")).device


def pick_dtype(dtype: DType, device: torch.device) -> torch.dtype:
    """By default bfloat16 where the hardware computes in it, and float32 elsewhere."""
    if dtype in (None, "auto"):
        if device.type == "cuda":
            native = torch.cuda.is_bf16_supported(including_emulation=False)
        else:
            native = device.type == "cpu" and torch.cpu._is_avx512_bf16_supported()
        return torch.bfloat16 if native else torch.float32
    name = str(dtype).removeprefix("torch.")
    if name not in ("float32", "bfloat16"):
        raise PrismError(f"dtype must be auto, float32 or bfloat16, got {dtype!r}")
    return getattr(torch, name)


def source_name(model: Location) -> str:
    """A hub id as it is; a folder by its absolute path, so that it is found from anywhere."""
    return str(Path(model).resolve()) if Path(model).is_dir() else str(model)


def exact_revision(model: Location, revision: str | None) -> str | None:
    """The commit that a hub model's revision stands for now; None for a folder."""
    if Path(model).is_dir():
        return None
    with blame(f"cannot load model {str(model)!r} (a folder or a hub id)"):
        return Path(cached_file(model, "config.json", revision=revision)).parent.name


def load_tokenizer(
    source: Location, *, revision: str | None = None, trust_remote_code: bool = False
) -> PreTrainedTokenizerBase:
    with blame(f"cannot load the tokenizer of model {str(source)!r} (a folder or a hub id)"):
        return AutoTokenizer.from_pretrained(source, revision=revision, trust_remote_code=trust_remote_code)


def refuse_quantized(config: PreTrainedConfig) -> None:
    if getattr(config, "quantization_config", None):
        raise PrismError(
            f"{config.name_or_path or 'the model'} is quantised, and adapters cannot be merged into such weights; "
            "use its bfloat16 checkpoint"
        )


def load_model(
    source: Location,
    *,
    dtype: torch.dtype,
    revision: str | None = None,
    trust_remote_code: bool = False,
    text_only: bool = False,
) -> PreTrainedModel:
    """A language model on the CPU, from safetensors only.

    A multimodal one stays whole, so that what is saved from it loads as it does; `text_only` leaves out what it can.
    """
    logging.disable_progress_bar()
    options: dict[str, Any] = {"revision": revision, "trust_remote_code": trust_remote_code}
    with blame(f"cannot load model {str(source)!r} (a folder or a hub id)"):
        config = AutoConfig.from_pretrained(source, **options)
        refuse_quantized(config)
        if config.is_encoder_decoder:
            raise PrismError(f"{source} is an encoder-decoder model; use a decoder-only one")
        multimodal = type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and not text_only
        model, report = (AutoModelForImageTextToText if multimodal else AutoModelForCausalLM).from_pretrained(
            source, dtype=dtype, use_safetensors=True, output_loading_info=True, **options
        )
    if report["missing_keys"]:
        raise PrismError(f"model {str(source)!r} is damaged: it lacks the weight {min(report['missing_keys'])}")
    return model.eval().requires_grad_(False)


def copy_model(model: PreTrainedModel, data: Callable[[Tensor], Tensor]) -> PreTrainedModel:
    """The same modules, with `data(parameter)` for each parameter."""
    return copy.deepcopy(model, {id(p): nn.Parameter(data(p.data), requires_grad=False) for p in model.parameters()})
