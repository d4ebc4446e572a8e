"""The `prism-infer` command."""

import argparse
import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path

from prism_infer.batch import generate_file, read_lines
from prism_infer.engine.engine import DEFAULT_BATCH_SIZE
from prism_infer.engine.request import Sampling
from prism_infer.errors import PrismError, short_errors
from prism_infer.generation import Policy
from prism_infer.policy.config import parse_weights
from prism_infer.policy.storage import locate, read_config
from prism_infer.serving.limits import Limits


def _parser() -> argparse.ArgumentParser:
    shared = argparse.ArgumentParser(add_help=False)
    shared.add_argument("policy", help="a run folder, a policy folder or a hub id")
    shared.add_argument("--dtype", choices=["auto", "float32", "bfloat16"], default="auto")
    shared.add_argument("--device", help="by default the GPU, if there is one")
    shared.add_argument("--revision", help="of a policy on the hub")
    shared.add_argument("--base-model", help="where the adapter's base model is, if it has moved")
    shared.add_argument("--trust-remote-code", action="store_true")
    shared.add_argument("--max-batch-size", type=int, default=DEFAULT_BATCH_SIZE, help="completions decoded at once")
    shared.add_argument("--kv-budget-gb", type=float, help="by default half of a GPU's free memory, or 4 on a CPU")
    shared.add_argument("--compile", action="store_true", help="use torch.compile, and CUDA graphs on a GPU")
    parser = argparse.ArgumentParser(prog="prism-infer", description="Decode and serve PRISM policies.")
    commands = parser.add_subparsers(required=True)

    generate = commands.add_parser("generate", parents=[shared], help="answer a prompt, or a JSONL file of them")
    generate.set_defaults(run=_generate)
    generate.add_argument("prompt", nargs="?")
    generate.add_argument(
        "--input", type=Path, help="JSONL with `prompt` or `messages`, and `weights` or `gamma` if wanted"
    )
    generate.add_argument("--output", type=Path, help="a new JSONL file; by default standard output")
    generate.add_argument("--weights", help="name=0.7,other=0.3 or a preset")
    generate.add_argument("--gamma", type=float)
    generate.add_argument("--max-new-tokens", type=int, default=Sampling.max_new_tokens)
    generate.add_argument("--temperature", type=float, default=Sampling.temperature, help="0, the default, is greedy")
    generate.add_argument("--top-p", type=float, default=Sampling.top_p)
    generate.add_argument("--top-k", type=int, default=Sampling.top_k)
    generate.add_argument("--seed", type=int)
    generate.add_argument("--stop", action="append", default=[])

    serve = commands.add_parser("serve", parents=[shared], help="start an OpenAI-compatible server with a playground")
    serve.set_defaults(run=_serve)
    serve.add_argument("--host", default="127.0.0.1")
    serve.add_argument("--port", type=int, default=8000)
    serve.add_argument("--api-key", default=os.environ.get("PRISM_API_KEY"), help="or set PRISM_API_KEY")
    serve.add_argument("--served-model-name", help="by default the policy folder's name")
    for limit in dataclasses.fields(Limits):
        flag = "--" + limit.name.replace("_", "-")
        serve.add_argument(flag, type=int, default=limit.default, help=f"{limit.metadata['help']} (%(default)s)")
    return parser


def _load(args: argparse.Namespace) -> Policy:
    return Policy.from_pretrained(
        args.policy,
        dtype=args.dtype,
        device=args.device,
        revision=args.revision,
        base_model=args.base_model,
        trust_remote_code=args.trust_remote_code,
    )


def _engine_options(args: argparse.Namespace) -> dict:
    return {"max_batch_size": args.max_batch_size, "kv_budget_gb": args.kv_budget_gb, "compile": args.compile}


def _generate(args: argparse.Namespace) -> None:
    if (args.prompt is None) == (args.input is None) or (args.output and not args.input):
        raise PrismError("give either a prompt, or --input FILE with an optional --output FILE")
    if args.output and args.output.exists():
        raise PrismError(f"{args.output} exists; remove it or choose another --output")
    sampling = Sampling(
        max_new_tokens=args.max_new_tokens,
        temperature=args.temperature,
        top_p=args.top_p,
        top_k=args.top_k,
        seed=args.seed,
        stop=tuple(args.stop),
    )
    weights = parse_weights(args.weights)
    read_config(locate(args.policy, revision=args.revision)).coefficients(weights, args.gamma)  # before the slow load
    if args.input:
        lines = read_lines(args.input)
        generate_file(_load(args), lines, args.output, sampling, weights, args.gamma, **_engine_options(args))
    else:
        policy = _load(args)
        requests = policy.requests([args.prompt], sampling, weights=weights, gamma=args.gamma)
        print(policy.decode(requests, **_engine_options(args))[0].text)


def _serve(args: argparse.Namespace) -> None:
    try:
        from prism_infer.serving.server import serve
    except ModuleNotFoundError as error:
        raise PrismError(f"serving needs {error.name}: install prism-infer with its extra [serve]") from error
    if args.api_key == "":
        raise PrismError("the API key is empty; give a key, or leave out --api-key and PRISM_API_KEY")
    limits = Limits(**{limit.name: getattr(args, limit.name) for limit in dataclasses.fields(Limits)})
    name = args.served_model_name or Path(args.policy).resolve().name
    serve(_load(args), name, args.host, args.port, args.api_key, limits, **_engine_options(args))


def main(argv: Sequence[str] | None = None) -> None:
    parser = _parser()
    args, rest = parser.parse_known_args(argv)
    if len(rest) == 1 and getattr(args, "prompt", "") is None and not rest[0].startswith("-"):
        args.prompt = rest.pop()  # argparse misses an optional positional that follows a flag
    if rest:
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    with short_errors():
        args.run(args)
