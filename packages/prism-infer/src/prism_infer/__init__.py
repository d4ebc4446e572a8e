"""Load, decode and serve PRISM policies."""

from prism_infer.engine.engine import Engine
from prism_infer.engine.request import Completion, Request, Sampling
from prism_infer.errors import PrismError
from prism_infer.generation import Policy
from prism_infer.policy.config import Branch, PolicyConfig, Preset

__all__ = ["Branch", "Completion", "Engine", "Policy", "PolicyConfig", "Preset", "PrismError", "Request", "Sampling"]
