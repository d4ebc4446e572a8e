"""What prism-train and prism-bench may use beyond the public names. It may change in any release."""

from prism_rewards.builtin.tools import Call, parse_call
from prism_rewards.convention import Completion, after_thought, between, is_still_thinking, whole_replies
from prism_rewards.references import (
    BUILT_IN,
    check_spec,
    import_reference,
    is_model_id,
    parse_reward_flags,
    reference_to,
)
from prism_rewards.scoring import DEFAULT_TIMEOUT_S

__all__ = [
    "BUILT_IN",
    "DEFAULT_TIMEOUT_S",
    "Call",
    "Completion",
    "after_thought",
    "between",
    "check_spec",
    "import_reference",
    "is_model_id",
    "is_still_thinking",
    "parse_call",
    "parse_reward_flags",
    "reference_to",
    "whole_replies",
]
