"""Data and rewards in, a trained policy out.

The names are listed in `__init__.pyi`. Each is imported on first use, so that commands can start without torch.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
