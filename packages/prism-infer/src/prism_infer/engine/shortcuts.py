"""Trying the engine's shortcuts against its reference, once for each loaded model."""

import logging

import torch
from torch import Tensor

from prism_infer.engine.blocks import PoolSize
from prism_infer.engine.checks import usable_length
from prism_infer.engine.graphs import CudaCapture
from prism_infer.engine.kernel_check import kernel_error
from prism_infer.engine.paged_runner import PagedRunner, Shortcuts
from prism_infer.engine.request import Request, Sampling
from prism_infer.engine.scheduler import Scheduler
from prism_infer.engine.work import Draw, Row
from prism_infer.errors import summary
from prism_infer.model.bodies import may_be_lean
from prism_infer.model.features import kv_shape
from prism_infer.policy.weights import PolicyWeights

logger = logging.getLogger("prism")

TOLERANCES = {torch.float32: 1e-3, torch.bfloat16: 0.1}  # of the features' root mean square
KERNEL_TOLERANCE = 0.05  # in an output, when the values are of order 1
_TITLES = {"lean": "the joined layers", "kernel": "the Triton attention kernel", "graphs": "CUDA graphs"}


def shortcuts_for(policy: PolicyWeights) -> Shortcuts:
    model = policy.model
    known = vars(model).setdefault("prism_shortcuts", {})
    if (kind := (model.device.type, model.dtype)) not in known:
        on_gpu = model.device.type == "cuda"
        known[kind] = working(policy, Shortcuts(may_be_lean(model), on_gpu, CudaCapture if on_gpu else None))
    return known[kind]


@torch.no_grad()
def working(policy: PolicyWeights, wanted: Shortcuts) -> Shortcuts:
    """Those of `wanted` that give what the torch path gives. It says so of each that does not."""
    if not any(wanted):
        return wanted
    long = 150 if wanted.kernel else 8  # the kernel must cross tiles and splits
    reference, chosen = trial_features(policy, Shortcuts(), long), Shortcuts()
    if not reference.isfinite().all():  # every request will say so
        return chosen

    def fault(shortcuts: Shortcuts) -> str | None:
        try:
            if shortcuts.kernel and not (gap := _kernel_gap(policy)) <= KERNEL_TOLERANCE:
                return f"attention differs by {gap:.2g}"
            gap = ((trial_features(policy, shortcuts, long) - reference).norm() / reference.norm()).item()
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            return f"{type(error).__name__}: {summary(error)}"
        return None if gap <= TOLERANCES.get(policy.model.dtype, 0.1) else f"the results differ by {gap:.1%}"

    if not fault(wanted):
        return wanted
    for name, title in _TITLES.items():
        candidate = chosen._replace(**{name: getattr(wanted, name)})
        if candidate == chosen or (candidate.graphs and not candidate.kernel):
            continue
        if reason := fault(candidate):
            logger.warning("Decoding without %s, which is slower; against the torch path, %s", title, reason)
        else:
            chosen = candidate
    return chosen


def _kernel_gap(policy: PolicyWeights) -> float:
    """At the model's own shape. Rounding in the whole model could hide a small fault here."""
    model, (_, key_heads, size) = policy.model, kv_shape(policy.model)
    heads = (model.config.get_text_config().num_attention_heads, key_heads)
    return kernel_error(model.device, model.dtype, heads=heads, size=size)


def trial_features(policy: PolicyWeights, shortcuts: Shortcuts, long: int) -> Tensor:
    """Of two samples of a long prompt and one of a short, over two steps or, if there are graphs to replay, three."""
    config, size, steps = policy.config, policy.vocabulary.size, 3 if long > 8 else 2
    length = max(1, min(long, (usable_length(policy) or long + steps) - steps))
    ids = torch.randint(size // 4, size // 2 + 1, (length,), generator=torch.Generator().manual_seed(0)).tolist()
    steered = config.coefficients(config.all_on(config.rewards[0]) if config.rewards else None)
    sampling = Sampling(max_new_tokens=steps, ignore_eos=True)
    requests = [Request(tuple(ids), steered, sampling)] * 2 + [
        Request(tuple(ids[-2:]), config.coefficients(), sampling)
    ]
    entries = max(request.cache_entries(config) for request in requests)
    runner = PagedRunner(policy, shortcuts, PoolSize(len(requests), entries))
    scheduler, features = Scheduler(runner.cache, 3), []
    scheduler.waiting += [Row(request, policy) for request in requests]
    while scheduler.waiting or scheduler.running:
        for work in scheduler.schedule():
            features.append(runner.features(work).to(torch.float32, copy=True))
            scheduler.advance(work, [Draw(ids[index % length], 0.0) for index in range(len(work.rows))])
    return torch.cat(features)
