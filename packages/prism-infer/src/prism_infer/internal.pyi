from .commands import Parser as Parser, dispatch as dispatch, given as given, take as take, underscored as underscored
from .engine.budget import free_gb as free_gb
from .engine.kernel_check import kernel_error as kernel_error
from .engine.request import DEFAULT_BATCH_SIZE as DEFAULT_BATCH_SIZE, derive_seed as derive_seed
from .engine.runner import Runner as Runner
from .engine.scheduler import Cache as Cache
from .engine.shortcuts import shortcuts_for as shortcuts_for
from .engine.work import Feed as Feed, Logits as Logits, Row as Row, Work as Work
from .errors import NotFinite as NotFinite, blame as blame, short_errors as short_errors, summary as summary
from .exporting.adapters import joined as joined
from .exporting.base_files import first_base as first_base, use_base_files as use_base_files
from .files import (
    Location as Location,
    check_unused as check_unused,
    same_place_near as same_place_near,
    staged as staged,
    write_atomically as write_atomically,
)
from .generation import PerPrompt as PerPrompt
from .model.blend import (
    Blender as Blender,
    Factors as Factors,
    RewardAdapters as RewardAdapters,
    with_adapters as with_adapters,
)
from .model.features import HeadForm as HeadForm, folds as folds, head_form as head_form, project as project
from .model.loading import (
    copy_model as copy_model,
    exact_revision as exact_revision,
    load_model as load_model,
    load_tokenizer as load_tokenizer,
    pick_device as pick_device,
    pick_dtype as pick_dtype,
    source_name as source_name,
)
from .model.lora import (
    ADAPTER_WEIGHTS as ADAPTER_WEIGHTS,
    Adapter as Adapter,
    base_weight as base_weight,
    merged_weight as merged_weight,
    round_unbiased as round_unbiased,
)
from .model.mixture import compose_branches as compose_branches
from .model.packed_forward import packed_forward as packed_forward
from .model.packing import Group as Group, Packing as Packing, pack as pack
from .model.positions import context_length as context_length, rope_switch as rope_switch
from .model.rows import rows_forward as rows_forward
from .policy.base import find_base as find_base, weights_fingerprint as weights_fingerprint
from .policy.config import (
    DEFAULT_GAMMA as DEFAULT_GAMMA,
    MAX_GAMMA as MAX_GAMMA,
    MAX_STRENGTH as MAX_STRENGTH,
    Weights as Weights,
    make_branches as make_branches,
    normalize_weights as normalize_weights,
    parse_weights as parse_weights,
)
from .policy.storage import (
    CONFIG as CONFIG,
    PREFIXES as PREFIXES,
    check_local as check_local,
    check_preset_target as check_preset_target,
    locate as locate,
    read_config as read_config,
    run_of as run_of,
    save_preset as save_preset,
    save_strength as save_strength,
    write_config as write_config,
)
from .prompts.defaults import set_template as set_template
from .prompts.encoding import (
    encode_prompt as encode_prompt,
    encode_reply as encode_reply,
    starts_turn as starts_turn,
    turn_end_id as turn_end_id,
)
from .prompts.messages import Tools as Tools
from .prompts.text import opened_thought as opened_thought
from .prompts.vocabulary import Vocabulary as Vocabulary
