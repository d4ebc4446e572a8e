"""Request bodies. A field that would change the reply and is not supported is refused, never ignored."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field, StrictFloat, StrictInt, model_validator

from prism_infer.engine.request import MAX_TOP_LOGPROBS
from prism_infer.serving.limits import MAX_CHOICES, MAX_STOP_CHARS, MAX_STOPS

_HARMLESS = {"user", "store", "metadata", "service_tier", "prompt_cache_key", "safety_identifier"}
_NEUTRAL = {
    "frequency_penalty": 0,
    "presence_penalty": 0,
    "repetition_penalty": 1,
    "logit_bias": {},
    "echo": False,
    "best_of": 1,
    "suffix": "",
    "response_format": {"type": "text"},
    "parallel_tool_calls": True,
}

Stop = Annotated[str, Field(min_length=1, max_length=MAX_STOP_CHARS)]
TopCount = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]


class StreamOptions(BaseModel):
    include_usage: bool = False


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid")

    model: str | None = None
    weights: Any = None
    gamma: StrictFloat | None = None
    strength: StrictFloat | None = None
    max_tokens: int | None = Field(None, ge=1)
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = Field(0, ge=-1)
    seed: int | None = None
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    stop: Annotated[list[Stop], Field(max_length=MAX_STOPS)] = []
    stop_token_ids: Annotated[list[int], Field(max_length=MAX_STOPS)] = []
    skip_special_tokens: bool = True
    ignore_eos: bool = False
    explain: bool = False
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    @model_validator(mode="before")
    @classmethod
    def _drop_inert(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        fields = {name: value for name, value in fields.items() if value is not None and name not in _HARMLESS}
        for name, neutral in _NEUTRAL.items():
            if fields.pop(name, neutral) != neutral:
                raise ValueError(f"{name} is not supported; leave it out")
        return fields | ({"stop": [fields["stop"]]} if isinstance(fields.get("stop"), str) else {})


class CompletionBody(Body):
    prompt: str | list[str] | list[StrictInt] | list[list[StrictInt]]
    logprobs: TopCount | None = None


class ChatBody(Body):
    messages: list[dict[str, Any]] = Field(min_length=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: TopCount = 0
    tools: list[dict[str, Any]] = []
    tool_choice: Literal["auto", "none"] = "auto"

    @property
    def active_tools(self) -> list[dict[str, Any]]:
        return self.tools if self.tool_choice == "auto" else []
