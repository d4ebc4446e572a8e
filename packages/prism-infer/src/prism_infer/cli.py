"""The `prism-infer` command. Each subcommand checks its flags first, and imports torch only then."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from prism_infer.batch.output import check_output
from prism_infer.commands import Parser, dispatch, given, take
from prism_infer.engine.request import DEFAULT_BATCH_SIZE, Sampling
from prism_infer.errors import PrismError, short_errors
from prism_infer.exporting.checks import export_scales
from prism_infer.files import check_unused
from prism_infer.policy.config import parse_weights
from prism_infer.policy.storage import locate, read_config
from prism_infer.serving.limits import Limits

if TYPE_CHECKING:
    from prism_infer.generation import Policy


def _loading_parser(command: str, about: str | None) -> Parser:
    parser = Parser(prog=f"prism-infer {command}", description=about)
    parser.add_argument("policy", help="A run folder, a policy folder or a hub id.")
    parser.add_argument("--dtype", choices=["auto", "float32", "bfloat16"], default="auto")
    parser.add_argument("--revision", help="Of a policy on the hub.")
    parser.add_argument("--base_model", help="Where the adapter's base model is, if it has moved.")
    parser.add_argument("--trust_remote_code", action="store_true")
    return parser


def _policy_parser(command: str, about: str | None) -> Parser:
    parser = _loading_parser(command, about)
    parser.add_argument("--device", help="By default the GPU, if there is one.")
    parser.add_argument("--max_batch_size", type=int, default=DEFAULT_BATCH_SIZE, help="Completions decoded at once.")
    parser.add_argument("--kv_budget_gb", type=float, help="By default half of a GPU's free memory, or 4 on a CPU.")
    return parser


def _load(flags: dict[str, Any]) -> "Policy":
    from prism_infer.generation import Policy

    options = given(flags, "dtype", "device", "revision", "base_model", "trust_remote_code")
    policy = Policy.from_pretrained(flags["policy"], **options)
    policy.config = policy.config.model_copy(update=given(flags, "raw_prompts"))
    return policy


def _engine_options(flags: dict[str, Any]) -> dict[str, Any]:
    return given(flags, "max_batch_size", "kv_budget_gb")


def _generate(arguments: Sequence[str]) -> None:
    """Answer a prompt, or a JSONL file of them."""
    parser = _policy_parser("generate", _generate.__doc__)
    from_file = any(word.partition("=")[0] == "--input" for word in arguments)
    parser.add_argument("prompt", nargs="?" if from_file else None)  # with "?", argparse misses one after a flag
    parser.add_argument("--input", help="In place of a prompt: JSONL with `prompt` or `messages` on each line.")
    parser.add_argument(
        "--output", help="A new JSONL file, or this batch's unfinished one; by default standard output."
    )
    parser.add_argument("--weights", help="name=0.7,other=0.3 or a preset.")
    parser.add_argument("--gamma", type=float)
    parser.add_argument("--strength", type=float, help="Stretches the weights about the default ones.")
    parser.add_argument("--max_new_tokens", type=int, default=Sampling.max_new_tokens)
    parser.add_argument("--temperature", type=float, default=Sampling.temperature, help="0 is greedy.")
    parser.add_argument("--top_p", type=float, default=Sampling.top_p)
    parser.add_argument("--top_k", type=int, default=Sampling.top_k)
    parser.add_argument("--seed", type=int)
    parser.add_argument("--raw_prompts", type=bool, help="Use the prompt as it stands. By default as in training.")
    parser.add_argument("--stop", action="append", default=[])
    flags = parser.read(arguments)
    output = Path(flags["output"]) if flags["output"] else None
    if (flags["prompt"] is None) == (flags["input"] is None) or (output and not flags["input"]):
        raise PrismError("give either a prompt, or --input FILE with an optional --output FILE")
    if output:
        check_output(output)
    flags["stop"] = tuple(flags["stop"])
    sampling = Sampling(**take(Sampling, flags))
    steering = {"weights": parse_weights(flags["weights"]), "gamma": flags["gamma"], "strength": flags["strength"]}
    folder = locate(flags["policy"], revision=flags["revision"])
    read_config(folder).coefficients(**steering)

    if flags["input"]:
        from prism_infer.batch.generate import generate_file
        from prism_infer.batch.lines import read_lines
        from prism_infer.policy.base import weights_fingerprint

        lines = read_lines(Path(flags["input"]))
        known_as = weights_fingerprint(folder) if output else None
        generate_file(_load(flags), lines, output, sampling, steering, known_as, **_engine_options(flags))
    else:
        policy = _load(flags)
        requests = policy.requests([flags["prompt"]], sampling, **steering)
        print(policy.decode(requests, **_engine_options(flags))[0].text)


def _serve(arguments: Sequence[str]) -> None:
    """Start an OpenAI-compatible server with a playground."""
    parser = _policy_parser("serve", _serve.__doc__)
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--api_key", help="Or set PRISM_API_KEY.")  # not as the default, which help would print
    parser.add_argument("--served_model_name", help="By default the policy folder's name.")
    parser.add_class_arguments(Limits)
    flags = parser.read(arguments)
    api_key = os.environ.get("PRISM_API_KEY") if flags["api_key"] is None else flags["api_key"]
    if api_key == "":
        raise PrismError("the API key is empty; give a key, or leave out --api-key and PRISM_API_KEY")
    limits, name = Limits(**take(Limits, flags)), flags["served_model_name"] or Path(flags["policy"]).resolve().name

    try:
        from prism_infer.serving.server import serve
    except ModuleNotFoundError as error:
        raise PrismError(f"serving needs {error.name}: pip install fastapi uvicorn prometheus-client") from error
    serve(_load(flags), name, flags["host"], flags["port"], api_key, limits, **_engine_options(flags))


def _export(arguments: Sequence[str]) -> None:
    """Write a blend policy at some weights, or a baseline, as a plain model or a PEFT adapter."""
    parser = _loading_parser("export", _export.__doc__)
    parser.add_argument("--out", required=True, help="A new folder.")
    parser.add_argument("--weights", help="name=0.7,other=0.3 or a preset. By default the policy's.")
    parser.add_argument("--strength", type=float, help="By default the preset's or the policy's.")
    parser.add_argument(
        "--adapter", action="store_true", help="A PEFT adapter; without --weights, the shared one and one per reward."
    )
    parser.add_argument("--gguf", action="store_true", help="Each adapter for llama.cpp too.")
    flags = parser.read(arguments)
    flags["weights"] = parse_weights(flags["weights"])
    check_unused(Path(flags["out"]).expanduser())
    export_scales(read_config(locate(flags["policy"], revision=flags["revision"])), flags["weights"], flags["strength"])

    from prism_infer.exporting.export import export

    export(**flags)
    print(f"The export is in {flags['out']}")


def main(argv: Sequence[str] | None = None) -> None:
    with short_errors():
        commands = {"generate": _generate, "serve": _serve, "export": _export}
        dispatch("prism-infer", "Decode, serve and export policies.", commands, argv)
