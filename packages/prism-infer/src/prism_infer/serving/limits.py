"""Every size that the server bounds."""

from dataclasses import asdict, dataclass

from prism_infer.errors import PrismError

MAX_CHOICES = 128  # prompts × n in one request
MAX_STOPS = 16
MAX_BIASES = 1024
MAX_STOP_CHARS = 256


@dataclass(frozen=True, kw_only=True)
class Limits:
    """Limits of the server.

    Args:
        max_model_len: Prompt and completion tokens; at most the model's.
        max_queue: Completions that may wait for the batch; more get 429.
        max_body_bytes: Larger requests get 413.
        shutdown_timeout_s: How long running requests may finish on SIGTERM.
    """

    max_model_len: int = 4096
    max_queue: int = 256
    max_body_bytes: int = 1 << 20
    shutdown_timeout_s: int = 30

    def __post_init__(self) -> None:
        for name, value in asdict(self).items():
            if value < (least := int(name in ("max_model_len", "max_body_bytes"))):
                raise PrismError(f"{name} must be {least} or more, got {value}")
