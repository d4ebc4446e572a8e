"""Any Hugging Face sequence classifier as a reward. Needs the extra `[models]`."""

import hashlib
import logging
import os
from collections.abc import Callable, Sequence
from typing import Any, Literal

from prism_rewards.convention import Bounds, Completion, RewardError, check_bounds, whole_replies
from prism_rewards.model_input import ModelInput, Prompt, Reader, Reads

logger = logging.getLogger("prism")

# align-anything's layout, which the paper's reward models have: a decoder, and one linear head on its last token.
_SCORE_MODELS = ("RewardModel", "ForScore", "ForCausalLM")
_SCORE_HEAD = {r"^score_head\.": "score."}


def default_device() -> str:
    """This rank's GPU, also before a trainer has made it the current one."""
    import torch

    count = torch.cuda.device_count()
    return f"cuda:{int(os.environ.get('LOCAL_RANK', '0')) % count}" if count else "cpu"


class RewardModel:
    """Scores with the classifier's own tokenizer and chat template.

    Args:
        model_id: a hub id or a folder.
        label: the output to use, by name or index; required if there are several.
        activation: applied to the outputs before `label` picks one.
        sign: -1 for a model whose high scores are bad.
        bounds: by default those of the activation, or "sigmoid" for raw scores.
        reads: "chat" (the default if there is a template), "pair" (otherwise) or "completion" alone.
        max_length: by default the model's. A longer input loses its oldest text first, and is counted.
    """

    def __init__(
        self,
        model_id: str,
        *,
        label: str | int | None = None,
        activation: Literal["sigmoid", "softmax"] | None = None,
        sign: int = 1,
        bounds: Bounds | None = None,
        reads: Reads | None = None,
        batch_size: int = 16,
        max_length: int | None = None,
        device: str | None = None,
        dtype: str = "auto",
        revision: str | None = None,
        trust_remote_code: bool = False,
    ) -> None:
        for name, value, valid in (
            ("sign", sign, (1, -1)),
            ("activation", activation, (None, "sigmoid", "softmax")),
            ("reads", reads, (None, "chat", "pair", "completion")),
        ):
            if value not in valid:
                raise RewardError(f"{name} must be one of {valid}, got {value!r}")
        try:
            import torch  # noqa: F401
            from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer
        except ImportError as error:
            raise RewardError("reward models need torch and transformers: install the extra [models]") from error

        options = {"revision": revision, "trust_remote_code": trust_remote_code}
        try:
            config = AutoConfig.from_pretrained(model_id, **options)
            if any(name.endswith(_SCORE_MODELS) for name in config.architectures or []):
                config.num_labels = 1  # their configs leave it at the default of two
            loading = {"key_mapping": _SCORE_HEAD, "ignore_mismatched_sizes": True, "output_loading_info": True}
            model, report = AutoModelForSequenceClassification.from_pretrained(
                model_id, config=config, dtype=dtype, **loading, **options
            )
            self.tokenizer = AutoTokenizer.from_pretrained(model_id, padding_side="right", **options)
        except Exception as error:
            raise RewardError(
                f"cannot load reward model {model_id!r}: {str(error).strip().partition(chr(10))[0]}"
            ) from error
        if report["missing_keys"]:
            raise RewardError(f"{model_id!r} is no trained sequence classifier: it lacks {min(report['missing_keys'])}")
        if report["mismatched_keys"]:
            key, saved, expected = min(report["mismatched_keys"])
            raise RewardError(
                f"{model_id!r} has a {key} of shape {list(saved)}, and its config.json implies {list(expected)}; "
                "for a head, set num_labels there"
            )
        if unused := [key for key in report["unexpected_keys"] if key.startswith("score")]:
            raise RewardError(
                f"{model_id!r} has a head weight that would be ignored, {min(unused)}; wrap it in a function"
            )
        labels = [model.config.id2label[index] for index in range(model.config.num_labels)]
        label = 0 if label is None and len(labels) == 1 else label
        if label not in [*labels, *range(len(labels))]:
            raise RewardError(f"label must be one of {model_id!r}'s outputs {labels}, got {label!r}")

        self.__name__ = str(model_id).rstrip("/").rpartition("/")[2]
        self.model = model.to(device or default_device()).eval()
        self.label = label if isinstance(label, int) else labels.index(label)
        self.activation, self.sign = activation, sign
        self.bounds = check_bounds(bounds or (sorted((0, sign)) if activation else "sigmoid"))
        self.reads = reads or ("chat" if self.tokenizer.chat_template else "pair")
        text = model.config.get_text_config()
        self.max_length = max_length or min(self.tokenizer.model_max_length, _positions(model))
        # A decoder finds each row's last token by the config's pad id, so padding must use that id.
        pads = getattr(text, "pad_token_id", None) is not None and text.pad_token_id == self.tokenizer.pad_token_id
        self._batch_size, self._said_cut = batch_size if pads else 1, False
        self.weights = _sample_digest(model)  # by which a run knows that it is the same model

    def __call__(self, prompts: Sequence[Prompt], completions: Sequence[Completion], **columns: Any) -> list[float]:
        import torch

        reader = Reader(self.tokenizer, self.reads, self.max_length)
        inputs = [reader.read(*pair) for pair in zip(prompts, whole_replies(completions, columns), strict=True)]
        self._report_cuts(inputs, columns.get("log_metric"))
        rows = [dict(read.fields) for read in inputs]
        order = sorted(range(len(rows)), key=lambda row: len(rows[row]["input_ids"]))
        scores: dict[int, float] = {}
        for start in range(0, len(rows), self._batch_size):
            chosen = order[start : start + self._batch_size]
            batch = self.tokenizer.pad([rows[row] for row in chosen], padding=len(chosen) > 1, return_tensors="pt")
            with torch.no_grad():
                outputs = self.model(**batch.to(self.model.device)).logits.float()
            if self.activation:
                outputs = outputs.sigmoid() if self.activation == "sigmoid" else outputs.softmax(-1)
            scores.update(zip(chosen, (self.sign * outputs[:, self.label]).tolist(), strict=True))
        return [scores[row] for row in range(len(rows))]

    def _report_cuts(self, inputs: Sequence[ModelInput], log_metric: Callable[[str, float], None] | None) -> None:
        cut = {part: sum(read.cut == part for read in inputs) for part in ("prompt", "reply")}
        for part, count in cut.items() if log_metric and inputs else ():
            log_metric(f"{self.__name__}/{part}_cut_ratio", count / len(inputs))  # type: ignore[misc]
        if any(cut.values()) and not self._said_cut:
            self._said_cut = True
            logger.warning(
                "The reward model %s reads at most %d tokens. Of %d inputs, it cut %d prompts and %d replies.",
                *(self.__name__, self.max_length, len(inputs), cut["prompt"], cut["reply"]),
            )


def _positions(model: Any) -> int:
    """RoBERTa's begin after its pad id."""
    table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    unused = 0 if getattr(table, "padding_idx", None) is None else table.padding_idx + 1  # type: ignore[union-attr]
    return (getattr(model.config.get_text_config(), "max_position_embeddings", None) or 1 << 20) - unused


def _sample_digest(model: Any) -> int:
    """Of some thousand values from each weight, which any training changes."""
    samples = [weight.flatten()[:: max(1, weight.numel() // 1024)].tolist() for weight in model.parameters()]
    return int.from_bytes(hashlib.sha256(repr(samples).encode()).digest()[:6])
