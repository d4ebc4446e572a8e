"""Load, decode and serve PRISM policies."""

from prism_infer.config import Branch, PolicyConfig, Preset
from prism_infer.engine import Engine
from prism_infer.errors import PrismError
from prism_infer.policy import Policy
from prism_infer.requests import Completion, Request, Sampling

__all__ = ["Branch", "Completion", "Engine", "Policy", "PolicyConfig", "Preset", "PrismError", "Request", "Sampling"]
