"""The policy and its presets as the models that a client lists and chooses."""

import difflib
import time
from typing import Any

from starlette.exceptions import HTTPException

from prism_infer.errors import PrismError
from prism_infer.policy.config import Weights, normalize_weights
from prism_infer.policy.weights import PolicyWeights
from prism_infer.serving.schemas import Body


class Models:
    """`name` is the policy at its defaults, and `name:preset`, or the preset's name alone, is at that preset."""

    def __init__(self, policy: PolicyWeights, name: str, max_model_len: int) -> None:
        self._config, self._name = policy.config, name
        presets = self._config.presets
        self._presets = {own: own for own in presets} | {f"{name}:{own}": own for own in presets} | {name: None}
        shown = {"default_weights", "always_on", "gamma", "strength", "presets", "step"}
        about = self._config.model_dump(include=shown) | {
            "rewards": self._config.rewards,
            "has_negative": self._config.has_negative,
            "branches": [branch.name for branch in self._config.branches],
            "chat": bool(policy.tokenizer.chat_template) and not self._config.raw_prompts,
        }
        self._shared = {"object": "model", "created": int(time.time()), "owned_by": "prism"}
        self._shared |= {"max_model_len": max_model_len, "prism": about}

    def listed(self) -> list[dict[str, Any]]:
        return [self.described(self._id(preset)) for preset in (None, *self._config.presets)]

    def described(self, model: str) -> dict[str, Any]:
        if model not in self._presets:
            raise self._unknown(model)
        preset = self._presets[model]
        return {"id": self._id(preset), "parent": preset and self._name, **self._shared}

    def weights_of(self, body: Body) -> Weights:
        """Clients must name a model, so any name will do, unless it may have been meant for a preset."""
        model = body.model or self._name
        if model not in self._presets:
            near = difflib.get_close_matches(model[:200].lower(), map(str.lower, self._config.presets), cutoff=0.75)
            if near or model.startswith(f"{self._name}:"):
                raise self._unknown(model)
        if (preset := self._presets.get(model)) and body.weights not in (None, preset):
            raise PrismError(
                f"the model {model!r} is a preset, which has its own weights; use the model {self._name!r}"
            )
        return preset or body.weights

    def used(self, body: Body) -> dict[str, Any]:
        """The fields in which a reply says how it was steered. Its weights sum to 1."""
        weights, rewards = self.weights_of(body), self._config.rewards
        chosen, gamma, strength = self._config.steering(weights, body.gamma, body.strength)
        shares = dict(zip(rewards, normalize_weights(chosen, rewards), strict=True)) if rewards else {}
        preset = weights if isinstance(weights, str) else None
        steering = {"preset": preset, "weights": shares, "gamma": gamma, "strength": strength}
        return {"model": self._id(self._presets.get(body.model or "")), "prism": steering}

    def _id(self, preset: str | None) -> str:
        return f"{self._name}:{preset}" if preset else self._name

    def _unknown(self, model: str) -> HTTPException:
        known = ", ".join(entry["id"] for entry in self.listed())
        return HTTPException(404, f"there is no model {model!r:.80}; this server has {known}")
