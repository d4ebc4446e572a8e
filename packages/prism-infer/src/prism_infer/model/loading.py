"""Loading Hugging Face models and tokenizers, and choosing their device, dtype and attention."""

import copy
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel, PreTrainedTokenizerBase
from transformers.utils import cached_file, logging

from prism_infer.errors import PrismError, blame
from prism_infer.files import Location
from prism_infer.model.attention import IMPLEMENTATION

Device = torch.device | str | None
DType = torch.dtype | str | None

# Tested to have plain causal attention and logits that are linear in the last hidden state.
FOLDED_TYPES = frozenset({"gpt2", "llama", "mistral", "phi", "qwen2", "qwen3"})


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


def load_model(
    source: Location, *, dtype: torch.dtype, revision: str | None = None, trust_remote_code: bool = False
) -> PreTrainedModel:
    """A causal language model on the CPU, frozen, from safetensors only."""
    logging.disable_progress_bar()
    with blame(f"cannot load model {str(source)!r} (a folder or a hub id)"):
        model, report = AutoModelForCausalLM.from_pretrained(
            source,
            revision=revision,
            dtype=dtype,
            use_safetensors=True,
            trust_remote_code=trust_remote_code,
            output_loading_info=True,
        )
    if report["missing_keys"]:
        raise PrismError(f"model {str(source)!r} is damaged: it lacks the weight {min(report['missing_keys'])}")
    return prepare_model(model)


def prepare_model(model: PreTrainedModel) -> PreTrainedModel:
    """Freeze a model, turn dropout off and select its attention."""
    # cuDNN plans anew for each shape, which is at every token, and its backward pass can give NaN under a mask.
    torch.backends.cuda.enable_cudnn_sdp(False)
    config = model.config
    if config.model_type in FOLDED_TYPES and not getattr(config, "sliding_window", None):
        model.set_attn_implementation(IMPLEMENTATION)
    elif getattr(config, "attn_logit_softcapping", None):
        model.set_attn_implementation("eager")  # SDPA cannot soft-cap
    return model.eval().requires_grad_(False)


def copy_model(model: PreTrainedModel, data: Callable[[Tensor], Tensor]) -> PreTrainedModel:
    """The same modules, with `data(parameter)` for each parameter."""
    return copy.deepcopy(model, {id(p): nn.Parameter(data(p.data), requires_grad=False) for p in model.parameters()})
