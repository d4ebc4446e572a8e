"""Any Hugging Face sequence classifier as a reward. Needs the extra `[models]`."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

from prism_rewards.convention import Bounds, Completion, RewardError, check_bounds, completion_text

Prompt = str | Sequence[Mapping[str, Any]]

# align-anything's layout, which the paper's reward models have: a decoder, and one linear head on its last token.
_SCORE_MODELS = ("RewardModel", "ForScore", "ForCausalLM")
_SCORE_HEAD = {r"^score_head\.": "score."}


class RewardModel:
    """Scores with the classifier's own tokenizer and chat template.

    Args:
        model_id: a hub id or a folder.
        label: the output to use, by name or index; required if there are several.
        activation: applied to the outputs before `label` picks one.
        sign: -1 for a model whose high scores are bad.
        bounds: by default those of the activation, or "sigmoid" for raw scores.
        reads: "chat" (the default if there is a template), "pair" (otherwise) or "completion" alone.
        max_length: by default the model's. A longer chat or pair loses its oldest text first.
    """

    def __init__(
        self,
        model_id: str,
        *,
        label: str | int | None = None,
        activation: Literal["sigmoid", "softmax"] | None = None,
        sign: int = 1,
        bounds: Bounds | None = None,
        reads: Literal["chat", "pair", "completion"] | None = None,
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
            import torch
            from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer
        except ImportError as error:
            raise RewardError("reward models need torch and transformers: install the extra [models]") from error

        options = {"revision": revision, "trust_remote_code": trust_remote_code}
        try:
            config = AutoConfig.from_pretrained(model_id, **options)
            if any(name.endswith(_SCORE_MODELS) for name in config.architectures or []):
                config.num_labels = 1  # their configs leave it at the default of two
            model, report = AutoModelForSequenceClassification.from_pretrained(
                model_id, config=config, key_mapping=_SCORE_HEAD, dtype=dtype, output_loading_info=True, **options
            )
            self.tokenizer = AutoTokenizer.from_pretrained(model_id, padding_side="right", **options)
        except (OSError, ValueError) as error:
            raise RewardError(f"cannot load reward model {model_id!r}: {str(error).splitlines()[0]}") from error
        if report["missing_keys"]:
            raise RewardError(f"{model_id!r} is no trained sequence classifier: it lacks {min(report['missing_keys'])}")
        if unused := [key for key in report["unexpected_keys"] if key.startswith("score")]:
            raise RewardError(
                f"{model_id!r} has a head weight that would be ignored, {min(unused)}; wrap it in a function"
            )
        labels = [model.config.id2label[index] for index in range(model.config.num_labels)]
        label = 0 if label is None and len(labels) == 1 else label
        if label not in [*labels, *range(len(labels))]:
            raise RewardError(f"label must be one of {model_id!r}'s outputs {labels}, got {label!r}")

        self.__name__ = str(model_id).rstrip("/").rpartition("/")[2]
        self.model = model.to(device or ("cuda" if torch.cuda.is_available() else "cpu")).eval()
        self.label = label if isinstance(label, int) else labels.index(label)
        self.activation, self.sign = activation, sign
        self.bounds = check_bounds(bounds or (sorted((0, sign)) if activation else "sigmoid"))
        self.reads = reads or ("chat" if self.tokenizer.chat_template else "pair")
        self.tokenizer.truncation_side = "right" if self.reads == "completion" else "left"
        positions = getattr(model.config, "max_position_embeddings", None) or 1 << 20
        self.max_length = max_length or min(self.tokenizer.model_max_length, positions)
        # A decoder finds each row's last token by the config's pad id, so padding must use that id.
        pads = model.config.pad_token_id is not None and model.config.pad_token_id == self.tokenizer.pad_token_id
        self.batch_size = batch_size if pads else 1

    def _encode(self, prompt: Prompt, reply: str) -> Any:
        limits = {"truncation": True, "max_length": self.max_length}
        messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else list(prompt)
        if self.reads == "chat":
            text = self.tokenizer.apply_chat_template(
                [*messages, {"role": "assistant", "content": reply}], tokenize=False
            )
            return self.tokenizer(text, add_special_tokens=False, **limits)
        if self.reads == "pair":
            context = "\n".join(message["content"] for message in messages if message["role"] != "system")
            # As a batch, because a lone empty second text is read as no pair at all.
            return {name: rows[0] for name, rows in self.tokenizer([context], [reply], **limits).items()}
        return self.tokenizer(reply, **limits)

    def __call__(self, prompts: Sequence[Prompt], completions: Sequence[Completion], **columns: Any) -> list[float]:
        import torch

        rows = [
            self._encode(prompt, completion_text(reply)) for prompt, reply in zip(prompts, completions, strict=True)
        ]
        order = sorted(range(len(rows)), key=lambda row: len(rows[row]["input_ids"]))
        scores: dict[int, float] = {}
        for start in range(0, len(rows), self.batch_size):
            chosen = order[start : start + self.batch_size]
            batch = self.tokenizer.pad([rows[row] for row in chosen], padding=len(chosen) > 1, return_tensors="pt")
            with torch.no_grad():
                outputs = self.model(**batch.to(self.model.device)).logits.float()
            if self.activation:
                outputs = outputs.sigmoid() if self.activation == "sigmoid" else outputs.softmax(-1)
            scores.update(zip(chosen, (self.sign * outputs[:, self.label]).tolist(), strict=True))
        return [scores[row] for row in range(len(rows))]
