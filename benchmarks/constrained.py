"""What one constrained request costs its neighbours in a real server, and how soon a bad schema is refused.

python benchmarks/constrained.py POLICY
"""

import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from statistics import median

import httpx

sys.path.append(str(Path(__file__).parent.parent / "testing"))
from servers import serve

TOKENS, ROUNDS = 48, 7
ITEM = {"type": "object", "properties": {"name": {"type": "string"}, "year": {"type": "integer"}}}
SCHEMA = {"type": "array", "minItems": 50, "items": ITEM | {"required": ["name", "year"]}}
BAD = {"a broken schema": {"type": "string", "pattern": "("}, "an oversized one": {"enum": list(range(100_000))}}


def as_format(schema):
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}}


with serve(sys.argv[1]) as server, ThreadPoolExecutor() as pool, httpx.Client(timeout=600) as client:

    def seconds(status=200, **fields):
        body = {"messages": [{"role": "user", "content": "List some inventions."}], "max_tokens": TOKENS, "seed": 0}
        start = time.perf_counter()
        assert client.post(f"{server.url}/v1/chat/completions", json=body | fields).status_code == status
        return time.perf_counter() - start

    def neighbours(count, other):
        beside = pool.submit(seconds, **other)
        taken = seconds(n=count, ignore_eos=True)
        beside.result()
        return taken

    seconds(**as_format(SCHEMA))
    for count in (1, 7):
        ratios = [neighbours(count, as_format(SCHEMA)) / neighbours(count, {"ignore_eos": True}) for _ in range(ROUNDS)]
        print(
            f"{count} beside a constrained request take {median(ratios):.3f} of their time beside a free one",
            flush=True,
        )
    for name, schema in BAD.items():
        print(f"{name} is refused in {1000 * seconds(400, **as_format(schema)):.0f} ms")
