"""The wording of ToolRL's prompts, read from its rows, so that BFCL is asked as the model was trained."""

import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Self

from prism_bench.tasks.sources import Row
from prism_infer import PrismError
from prism_rewards.internal import Call, between

_TOOL_LIST = re.compile(r"^1\. Name: .*^Parameters: [^\n]*", re.DOTALL | re.MULTILINE)


@dataclass(frozen=True)
class Layout:
    """The system message around its list of tools, the history's heading, and the thoughts of earlier turns."""

    before_tools: str
    after_tools: str
    heading: str
    thought_before_call: str
    thought_before_response: str

    @classmethod
    def of(cls, rows: Iterable[Row]) -> Self:
        """From rows of the `toolrl` loader. Their gold thoughts are placeholders, one for each kind of turn."""
        frame = None
        thoughts: dict[bool, str] = {}  # by whether the turn makes a call
        for row in rows:
            system, user = (message["content"] for message in (row["prompt"][0], row["prompt"][-1]))
            if frame is None and (tools := _TOOL_LIST.search(system)) and "<user>" in user:
                frame = system[: tools.start()], system[tools.end() :], user.partition("<user>")[0]
            thoughts.setdefault("<tool_call>" in row["ground_truth"], between(row["ground_truth"], "think") or " ")
        if frame is None:
            raise PrismError("no ToolRL row has a list of tools and a <user> turn; give ToolRL's data as `toolrl`")
        return cls(*frame, thoughts.get(True, " "), thoughts.get(False, " "))

    def prompt(self, functions: Sequence[Row], history: Sequence[str]) -> list[dict[str, str]]:
        tools = "\n".join(
            f"{number}. Name: {function['name']}\nDescription: {function['description']}\n"
            f"Parameters: {json.dumps(function['parameters']['properties'], ensure_ascii=False)}"
            for number, function in enumerate(functions, 1)
        )
        return [
            {"role": "system", "content": self.before_tools + tools + self.after_tools},
            {"role": "user", "content": self.heading + "\n\n".join(history)},
        ]

    def turn(self, calls: Sequence[Call]) -> str:
        """The model's side of a turn that makes these calls, or none."""
        if not calls:
            return f"<think>{self.thought_before_response}</think>\n<response> I cannot do that yet. </response>"
        lines = [json.dumps(call._asdict(), ensure_ascii=False) for call in calls]
        return "\n".join([f"<think>{self.thought_before_call}</think>", "<tool_call>", *lines, "</tool_call>"])
