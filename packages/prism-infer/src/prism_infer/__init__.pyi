from .engine.engine import Engine as Engine
from .engine.request import Completion as Completion, Request as Request, Sampling as Sampling
from .errors import PrismError as PrismError
from .exporting.export import export as export
from .generation import Policy as Policy
from .policy.config import Branch as Branch, PolicyConfig as PolicyConfig, Preset as Preset
