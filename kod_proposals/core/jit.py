"""Decorators that compile numba kernels: cached on disk, without the GIL, and with IEEE division."""

import logging
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any, Literal

import numba
from numba.core import event
from numba.core.caching import FunctionCache

Kernel = Callable[..., Any]

log = logging.getLogger(__name__)

_NUMBA_OPTIONS: dict[str, Any] = {
    "nogil": True,
    "error_model": "numpy",
    # These flags suffice to vectorise sums, and NaN and infinity keep their meaning.
    "fastmath": {"reassoc", "contract", "arcp", "nsz"},
}


def kernel(function: Kernel, inline: Literal["never", "always"] = "never") -> Kernel:
    """Compile `function` with numba on its first call, and cache the machine code on disk."""
    dispatcher = numba.njit(inline=inline, **_NUMBA_OPTIONS)(function)
    _FaultTolerantCache.install(dispatcher, function)
    return dispatcher


def inline_kernel(function: Kernel) -> Kernel:
    """Like `kernel`, but inline `function` into the kernels that call it."""
    return kernel(function, "always")


class _FaultTolerantCache(FunctionCache):
    """A disk cache that is rebuilt if it is corrupt, and skipped if it is not writable.

    This is the only adapter to numba's private caching API: `FunctionCache` and `Dispatcher._cache`.
    """

    @classmethod
    def install(cls, dispatcher: Any, function: Kernel) -> None:
        """Give `dispatcher` a cache of this class, as `cache=True` does with numba's own class."""
        try:
            dispatcher._cache = cls(function)
        except RuntimeError:  # No cache directory is writable.
            _warn_cache_unavailable()

    def load_overload(self, signature: Any, target_context: Any) -> Any:
        try:
            return super().load_overload(signature, target_context)
        except Exception:  # Unpickling corrupt data can raise any exception.
            with suppress(OSError):
                self.flush()
            return None

    def save_overload(self, signature: Any, compile_result: Any) -> None:
        try:
            super().save_overload(signature, compile_result)
        except Exception:  # Saving also unpickles the index.
            _warn_cache_unavailable()


@cache  # Warn only once.
def _warn_cache_unavailable() -> None:
    log.warning("compiled kernels cannot be cached, so each start is slow; set NUMBA_CACHE_DIR to a writable directory")


class _CompilationListener(event.Listener):
    """Logs once why a first run is slow."""

    has_warned = False

    def on_start(self, compile_event: Any) -> None:
        if not self.has_warned and compile_event.data["dispatcher"].__module__.startswith("kod_proposals"):
            self.has_warned = True
            log.warning("compiling kernels; this takes about half a minute, and only once")

    def on_end(self, compile_event: Any) -> None:
        pass


event.register("numba:compile", _CompilationListener())
