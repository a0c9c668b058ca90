"""Video, optical flow and saliency from spike-camera recordings of any length."""

import lazy_loader

__version__ = "0.5.0"

# `__init__.pyi` lists the public names. Each is imported on first use, so that `spikeline --help` starts quickly.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
