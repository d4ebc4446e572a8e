"""What /metrics reports."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

_SECONDS = (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100, 300)


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.running = Gauge("prism_running", "Completions in the batch", registry=registry)
        self.waiting = Gauge("prism_waiting", "Completions in the queue", registry=registry)
        self.completions = Counter("prism_completions", "Ended completions", ["finish_reason"], registry=registry)
        self.errors = Counter("prism_errors", "Requests answered with an error", ["status"], registry=registry)
        self.prompt_tokens = Counter("prism_prompt_tokens", "Prompt tokens accepted", registry=registry)
        self.completion_tokens = Counter("prism_completion_tokens", "Tokens generated", registry=registry)
        self.first_token = Histogram(
            "prism_first_token_seconds", "Wait for a first token", buckets=_SECONDS, registry=registry
        )
        self.latency = Histogram(
            "prism_completion_seconds", "Wait for a last token", buckets=_SECONDS, registry=registry
        )
