"""Request bodies. A field that would change the reply and is not supported is refused, never ignored."""

from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field, StrictFloat, StrictInt, model_validator

from prism_infer.engine.asking import Asking
from prism_infer.engine.request import MAX_TOP_LOGPROBS
from prism_infer.serving.limits import MAX_BIASES, MAX_CHOICES, MAX_STOP_CHARS, MAX_STOPS

_HARMLESS = {
    *("user", "store", "metadata", "service_tier", "safety_identifier", "request_id", "priority", "prediction"),
    *("prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"),
}
_NEUTRAL = {"echo": False, "best_of": 1, "suffix": "", "modalities": ["text"], "use_beam_search": False}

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
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Annotated[dict[int, float], Field(max_length=MAX_BIASES)] = {}
    min_tokens: int = 0
    response_format: dict[str, Any] | None = None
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
    tools: list[dict[str, Any]] | None = None
    tool_choice: Any = None
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] = {}
    reasoning_effort: str | None = None
    separate_reasoning: bool = True

    @property
    def asking(self) -> Asking:
        effort = {"reasoning_effort": self.reasoning_effort} if self.reasoning_effort else {}
        return Asking(
            tools=self.tools,
            tool_choice=self.tool_choice,
            parallel_tool_calls=self.parallel_tool_calls,
            response_format=self.response_format,
            chat_template_kwargs=effort | self.chat_template_kwargs,
        )


class TokenizeBody(BaseModel):
    """vLLM's: a prompt as `/v1/completions` reads it, or messages as a chat does."""

    model_config = ConfigDict(extra="forbid")

    model: str | None = None
    prompt: str | None = None
    messages: list[dict[str, Any]] | None = None
    tools: list[dict[str, Any]] | None = None
    chat_template_kwargs: dict[str, Any] | None = None


class DetokenizeBody(BaseModel):
    model: str | None = None
    tokens: list[StrictInt]
