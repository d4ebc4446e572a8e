"""What prism-train and prism-bench may use beyond the public names. It may change in any release."""

from prism_rewards.builtin.tools import Call, parse_call
from prism_rewards.convention import Completion, between
from prism_rewards.references import check_spec, import_reference, is_model_id, parse_reward_flags, reference_to
from prism_rewards.scoring import DEFAULT_TIMEOUT_S

__all__ = [
    "DEFAULT_TIMEOUT_S",
    "Call",
    "Completion",
    "between",
    "check_spec",
    "import_reference",
    "is_model_id",
    "parse_call",
    "parse_reward_flags",
    "reference_to",
]
