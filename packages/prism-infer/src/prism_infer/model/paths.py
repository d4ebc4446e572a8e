"""Choosing how to run a model: the fastest way that gives what its own plain forward pass gives."""

from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import PreTrainedModel

from prism_infer.errors import PrismError, summary
from prism_infer.model.attention import IMPLEMENTATION, Scoring
from prism_infer.model.cohort import Cohort
from prism_infer.model.features import HeadForm, head_form, hidden_states, project
from prism_infer.model.loading import refuse_quantized
from prism_infer.model.packed_forward import packed_forward
from prism_infer.model.packing import Group, pack
from prism_infer.model.positions import attention_windows
from prism_infer.model.rows import Lane, head_inputs, rows_forward

_PROMPT_LENGTHS, _REPLY_LENGTH, _PREFIX_LENGTH = (4, 9), 3, 2
_EXACT = 1e-3  # of the logits' spread
_ROUNDINGS = 2.0  # a gap may be this many times what rounding alone makes; right paths stay under 1


def prepare_model(model: PreTrainedModel) -> PreTrainedModel:
    """Freeze a model, turn dropout off, and choose its path. One that no path fits is refused."""
    # cuDNN plans anew for each shape, which is at every token, and its backward pass can give NaN under a mask.
    torch.backends.cuda.enable_cudnn_sdp(False)
    refuse_quantized(model.config)
    model.eval().requires_grad_(False)
    if not hasattr(model, "prism_path"):
        if getattr(model.config.get_text_config(), "attn_logit_softcapping", None):
            model.set_attn_implementation("eager")  # SDPA cannot soft-cap
        try:
            with torch.no_grad():
                vars(model)["prism_path"] = _Trial(model).fastest_path()
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            raise PrismError(f"cannot use this {model.config.model_type} model: {summary(error)}") from error
    return model


class _Layers:
    """A layout that only notes what each layer asks of it."""

    def __init__(self) -> None:
        self.windows: list[tuple[int, int | None]] = []
        self.shapes: set[tuple[int, ...]] = set()

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, scoring: Scoring) -> Tensor:
        self.windows.append((layer, scoring.window))
        self.shapes |= {tuple(key.shape[1:]), tuple(value.shape[1:])}
        return query.contiguous()


class _Trial:
    """Two short prompts, each with a reply and a branch of its own. Every pass gives logits [2,reply,V]."""

    def __init__(self, model: PreTrainedModel) -> None:
        self.model, self._random = model, torch.Generator().manual_seed(0)
        size, _ = model.get_input_embeddings().weight.shape
        self.groups = [Group(self._ids(size, length), [self._ids(size, _REPLY_LENGTH)]) for length in _PROMPT_LENGTHS]
        embeddings = model.get_input_embeddings()(torch.tensor(self.groups[0].prompt_ids, device=model.device)).float()
        self.offsets = 0.5 * embeddings.std() * self._noise(2, _PREFIX_LENGTH, embeddings.shape[1])
        self.plain = self._plain(self.offsets)
        if not self.plain.isfinite().all():
            raise ValueError("its logits are not finite, so its weights are damaged or have diverged")

    def fastest_path(self) -> str:
        vars(self.model)["prism_head"] = self._head_form()
        if self._folds():
            return "folded"
        if torch.equal(self.plain, self._plain(0 * self.offsets)):
            raise ValueError("it does not read its tokens through its embedding layer, so branches cannot differ")
        if not self._agrees(self._whole_rows(), slack=2):
            raise ValueError("a token's logits depend on later tokens or on the rest of the batch")
        if self._works(lambda: self._decoded(padded=True)):
            return "padded rows"
        if not self._agrees(self._decoded(padded=False), slack=2):
            raise ValueError("decoding from its cache does not give what its plain forward pass gives")
        return "unpadded rows"

    def _head_form(self) -> HeadForm | None:
        """What the config says of the head, if that gives the model's own logits."""
        model, form = self.model, HeadForm.stated_by(self.model.config)
        if type(head := model.get_output_embeddings()) is not torch.nn.Linear:
            return None
        with head_inputs(model) as hidden:
            own = model(
                input_ids=torch.tensor([self.groups[1].prompt_ids], device=model.device), use_cache=False
            ).logits
        if len(hidden) != 1 or own.shape != (1, 1, head.out_features):
            return None
        tolerance = max(_EXACT, 2 * torch.finfo(model.dtype).eps) * own.float().square().mean().sqrt().item()
        return form if _distance(form.logits(head(hidden[0][:, -1:])), own) <= tolerance else None

    def _folds(self) -> bool:
        model, config = self.model, self.model.config
        if not (model.is_backend_compatible() and head_form(model) and attention_windows(config)):
            return False
        own = config.get_text_config()._attn_implementation
        model.set_attn_implementation(IMPLEMENTATION)
        if not (folds := self._works(self._packed)):
            model.set_attn_implementation("sdpa" if own == IMPLEMENTATION else own)
        return folds

    def _works(self, attempt: Callable[[], Tensor]) -> bool:
        with suppress(Exception):  # what a model does with inputs that it was not written for is anyone's guess
            return self._agrees(attempt())
        return False

    def _agrees(self, logits: Tensor, slack: float = 1) -> bool:
        """`slack` is for the last resort, where rounding must not get a sound model refused."""
        gap, spread = _distance(logits, self.plain), _distance(self.plain[0], self.plain[1])
        return gap <= _EXACT * spread or gap <= slack * _ROUNDINGS * self._rounding

    @cached_property
    def _rounding(self) -> float:
        """How far the logits move when the embeddings move by a rounding error."""
        return _distance(self._plain(self.offsets, jitter=torch.finfo(self.model.dtype).eps), self.plain)

    def _plain(self, offsets: Tensor, jitter: float = 0.0) -> Tensor:
        """Each alone, with no mask, positions or cache."""

        def alone(group: Group, offset: Tensor) -> Tensor:
            def shift(_module: Any, _inputs: Any, embeddings: Tensor) -> Tensor:
                if embeddings.shape[:-1] != ids.shape:
                    return embeddings
                moved = embeddings + F.pad(offset, (0, 0, len(group.prompt_ids) - _PREFIX_LENGTH, _REPLY_LENGTH - 1))
                return (moved * (1 + jitter * self._noise(*moved.shape))).to(embeddings.dtype)

            ids = torch.tensor([[*group.prompt_ids, *group.completions[0][:-1]]], device=offset.device)
            with self.model.get_input_embeddings().register_forward_hook(shift):
                return self.model(input_ids=ids, use_cache=False).logits[0, -_REPLY_LENGTH:].float()

        return torch.stack([alone(*pair) for pair in zip(self.groups, offsets, strict=True)])

    def _packed(self) -> Tensor:
        model, device, layers = self.model, self.offsets.device, _Layers()
        hidden_states(model, self.offsets[0].to(model.dtype), torch.arange(_PREFIX_LENGTH, device=device), layers)
        # These prompts are too short to show a window, so each layer must ask for the one that the config states.
        assert layers.windows == list(enumerate(attention_windows(model.config) or []))
        (shape,) = layers.shapes  # the cache has one
        vars(model)["prism_kv_shape"] = (len(layers.windows), *shape)
        features, _ = packed_forward(model, pack(self.groups, _PREFIX_LENGTH, device), self.offsets)
        return _own_branches(project(model, features))

    def _whole_rows(self) -> Tensor:
        return _own_branches(project(self.model, rows_forward(self.model, self.groups, self.offsets)))

    def _decoded(self, *, padded: bool) -> Tensor:
        """As the engine would: cohorts take turns, and each has a spare lane that ends early."""
        lanes = [Lane(tuple(group.prompt_ids), len(group.prompt_ids), k) for k, group in enumerate(self.groups)]
        together = [lanes] if padded else [[lane] for lane in lanes]
        steps: list[list[Tensor]] = [[], []]
        cohorts = []
        for members in together:
            spare = members[-1]._replace(branch=1 - members[-1].branch)
            cohorts.append((Cohort(self.model, [spare, *members], self.offsets, padded=padded), members))
            for lane, logits in zip(members, cohorts[-1][0].first[1:], strict=True):
                steps[lane.branch].append(logits)
        for index in range(_REPLY_LENGTH - 1):
            for cohort, members in cohorts:
                tokens = {at: self.groups[lane.branch].completions[0][index] for at, lane in enumerate(members, 1)}
                outputs = cohort.step(tokens)
                for at, lane in enumerate(members, 1):
                    steps[lane.branch].append(outputs[at])
        return torch.stack([torch.stack(own) for own in steps])

    def _ids(self, vocabulary: int, count: int) -> list[int]:
        """From the middle of the vocabulary, since special tokens are at its ends."""
        return torch.randint(vocabulary // 4, vocabulary // 2 + 1, (count,), generator=self._random).tolist()

    def _noise(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._random).to(self.model.device)


def _own_branches(logits: Tensor) -> Tensor:
    """From both replies under both branches, [2,2·reply,V]."""
    return torch.stack([logits[0, :_REPLY_LENGTH], logits[1, _REPLY_LENGTH:]])


def _distance(first: Tensor, second: Tensor) -> float:
    """The root mean square, apart from what shifts a whole distribution and so changes nothing."""
    return (first.float() - second.float()).var(-1).mean().sqrt().item()
