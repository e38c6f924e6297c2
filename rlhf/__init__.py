"""Fine-tune language models from rewards. `__init__.pyi` lists the whole public interface."""

import lazy_loader

# Each name is imported on first use, because torch takes seconds to load and `rlhf --help` should not.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
