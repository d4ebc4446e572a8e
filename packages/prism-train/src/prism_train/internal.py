"""What prism-bench may use beyond the public names. It may change in any release.

The names are listed in `internal.pyi`. Each is imported on first use, so that commands can start without torch.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub("prism_train", __file__)
