"""Lossless speculative decoding: the drafter changes the speed, never the text.

The names in __init__.pyi are the public interface. Every submodule, and every name with a leading underscore, is
private and may change in any release.
"""

import lazy_loader

# Names load on first use, so that the command line can answer --help, and catch Ctrl-C, before NumPy is imported.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
