"""Every size that the server bounds."""

from dataclasses import asdict, dataclass, field

from prism_infer.errors import PrismError

MAX_CHOICES = 128  # prompts × n in one request
MAX_STOPS = 16
MAX_STOP_CHARS = 256


@dataclass(frozen=True, kw_only=True)
class Limits:
    max_model_len: int = field(default=4096, metadata={"help": "prompt and completion tokens; at most the model's"})
    max_queue: int = field(default=256, metadata={"help": "completions that may wait for the batch; more get 429"})
    max_body_bytes: int = field(default=1 << 20, metadata={"help": "larger requests get 413"})
    shutdown_timeout_s: int = field(default=30, metadata={"help": "how long running requests may finish on SIGTERM"})

    def __post_init__(self) -> None:
        for name, value in asdict(self).items():
            if value < (least := int(name in ("max_model_len", "max_body_bytes"))):
                raise PrismError(f"{name} must be {least} or more, got {value}")
