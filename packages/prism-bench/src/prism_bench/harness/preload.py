"""What every cell would otherwise import and build anew. The process that cells are forked from imports this once."""

import transformers.models.llama.modeling_llama  # noqa: F401
from transformers.conversion_mapping import get_checkpoint_conversion_mapping

get_checkpoint_conversion_mapping("llama")  # compiles a thousand patterns, which is a third of a miniature's evaluation
