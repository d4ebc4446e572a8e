from .data.files import data_files as data_files, splits_in as splits_in
from .data.prompts import Prompts as Prompts, row_bytes as row_bytes
from .data.readers import read_file as read_file
from .data.tables import hold_out as hold_out
from .display.estimates import Estimate as Estimate, standard_error as standard_error
from .display.plots import COLOURS as COLOURS, panels as panels
from .display.progress import progress_bar as progress_bar
from .display.tables import Table as Table, markdown_text as markdown_text
from .jobs.any_model import is_policy as is_policy, load_any as load_any
from .jobs.tuning.search import DEFAULT_BUDGET as DEFAULT_BUDGET
from .jobs.warm_start import WarmStart as WarmStart, warm_start_config as warm_start_config
from .learner.backbone import linear_layers as linear_layers
from .rollout.trial import Decoder as Decoder, try_policy as try_policy
from .run.folder import RunFolder as RunFolder
from .run.identity import RunIdentity as RunIdentity
from .run.secrets import has_secret as has_secret
from .settings.recipe import Recipe as Recipe, read_recipe as read_recipe
