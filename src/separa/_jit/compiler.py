"""Compiling loops with Numba, and caching them on disk.

This is the only module that extends Numba's private classes, which is why the package bounds
Numba's version. ``_SignatureCache`` is required for correctness, and ``HelperCompiler`` shortens
the first ``fit`` by about a quarter.
"""

import hashlib
import logging
import pickle
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from multiprocessing import parent_process
from pathlib import Path
from typing import Any, ClassVar

import llvmlite
import numba
import numpy as np
from numba.core import event
from numba.core.caching import FunctionCache
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler
from numba.core.serialize import dumps
from numba.extending import register_jitable
from numpy.typing import DTypeLike, NDArray

from separa._jit.cpu_features import VECTOR_BITS
from separa._jit.dependencies import compute_dependency_digest

Array = NDArray[Any]


class _LinkOnlyLibrary(JITCodeLibrary):
    """LLVM IR that is linked into entry points and optimized there. It has no address."""

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True

    @property
    def codegen(self) -> Any:
        """A no-op target for ``set_env``, which Numba calls to store the Python environment."""
        return self

    def set_env(self, name: str, environment: Any) -> None:
        pass


class HelperCompiler(Compiler):
    """A compiler that stops at LLVM IR, for helpers that inherit no option from their callers.

    By default, Numba optimizes each helper with all of its callees and generates machine code, once
    for each set of options among its callers. That is wasted: only the entry point's code runs.
    """

    _compiled: ClassVar[dict[Any, Any]] = {}

    def compile_extra(self, function: Any) -> Any:
        key = function, self.state.args
        if key not in self._compiled:
            codegen = self.state.targetctx.codegen()
            self.state.library = _LinkOnlyLibrary(codegen, function.__qualname__)
            # Numba raises an error if it records a second compile time in the same metadata.
            self._compiled[key] = super().compile_extra(function)._replace(metadata=None)
        return self._compiled[key]


# Without reference counting, passing arrays between helpers is free, and compilation is faster.
_JIT_OPTIONS = {"error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}
# Unless they are set here, a helper inherits the first two options from its caller.
_HELPER_OPTIONS = {"fastmath": False, "forceinline": False, "pipeline_class": HelperCompiler}
_CHECKSUM_BYTES = hashlib.sha256().digest_size


class _SignatureCache(FunctionCache):
    """A cache with one checksummed file per signature, where any failure is a cache miss.

    Numba's own cache is not safe here. It checks only the entry point's source file, so it loads
    stale code after a helper in another file changes. Its shared index numbers the data files, so
    two processes can save different signatures under one number. A corrupt file makes it raise.
    """

    def load_overload(self, signature: Any, context: Any) -> Any:
        # Unlike Numba's, this omits context.refresh(), whose imports take half a second.
        key = self._index_key(signature, context.codegen())
        with suppress(Exception):  # unpickling can raise any type
            content = self._get_path(key).read_bytes()
            checksum, payload = content[:_CHECKSUM_BYTES], content[_CHECKSUM_BYTES:]
            if checksum == hashlib.sha256(payload).digest():
                saved_key, reduced_result = pickle.loads(payload)
                if saved_key == key:
                    return self._impl.rebuild(context, reduced_result)
        return None

    def save_overload(self, signature: Any, result: Any) -> None:
        if not self._impl.check_cachable(result):
            return
        key = self._index_key(signature, result.codegen)
        payload = dumps((key, self._impl.reduce(result)))
        with suppress(OSError):  # such as a full disk, or a quota
            self._impl.locator.ensure_cache_path()
            with self._cache_file._open_for_write(self._get_path(key)) as stream:
                stream.write(hashlib.sha256(payload).digest() + payload)

    @cached_property
    def dependency_digest(self) -> str:
        # Computed at the first call: at decoration, later globals are still undefined.
        digest = compute_dependency_digest(self._py_func, (__name__,))
        # Numba names symbols after the function, and the closures of one factory must not collide.
        self._py_func.__qualname__ += f"_{digest[:12]}"
        return digest

    def _index_key(self, signature: Any, codegen: Any) -> Any:
        target = codegen.magic_tuple(), VECTOR_BITS
        return signature, _list_field_names(signature), target, self.dependency_digest

    def _get_path(self, key: Any) -> Path:
        digest = _hash_strings(repr(key), numba.__version__, llvmlite.__version__)
        return Path(self.cache_path, f"{self._impl.filename_base}.{digest}.nbc")


def jit_entry_point(function: Callable[..., Any] | None = None, /, **options: Any) -> Any:
    """Compile a loop that Python calls. It runs without the GIL, and cannot allocate arrays.

    ``options`` are passed to Numba. ``fastmath`` takes a set of named flags, and never True, which
    breaks comparisons with infinity.
    """
    if function is None:
        return partial(jit_entry_point, **options)
    vars(function)["compile_options"] = options  # for the digest
    compiled = numba.njit(**_JIT_OPTIONS | {"nogil": True} | options)(function)
    with suppress(RuntimeError):  # no cache directory is writable
        compiled._cache = _SignatureCache(function)
    return compiled


def jit_helper(function: Callable[..., Any] | None = None, /, **options: Any) -> Any:
    """Mark a function that only compiled code calls. Use ``forceinline=True`` in inner loops."""
    if function is None:
        return partial(jit_helper, **options)
    vars(function)["compile_options"] = options
    return register_jitable(**_JIT_OPTIONS | _HELPER_OPTIONS | options)(function)


def as_readonly_array(array: Any, dtype: DTypeLike | None = None) -> Array:
    """Return a read-only, aligned, C-contiguous array. Each other layout would compile again."""
    view = np.asarray(array, dtype, "C")
    view = view.view() if view.flags.aligned else view.copy()
    view.setflags(write=False)
    return view


class _FirstUseNotice(event.Listener):
    """A listener that logs the first compilation, as a warning if the session is interactive."""

    def __init__(self) -> None:
        self.is_pending = True

    def on_start(self, compile_event: Any) -> None:
        module = compile_event.data["dispatcher"].py_func.__module__ or ""
        if self.is_pending and module.startswith("separa."):
            self.is_pending = False
            logging.getLogger("separa").log(
                logging.WARNING if _is_interactive_session() else logging.INFO,
                "separa is compiling for this processor (first use only)...",
            )

    def on_end(self, _: object) -> None:
        pass


def _is_interactive_session() -> bool:
    if parent_process():  # workers share one terminal, and each would repeat the notice
        return False
    try:
        return "ipykernel" in sys.modules or sys.stderr.isatty()
    except AttributeError, ValueError:  # None, closed, or a write-only replacement
        return False


_first_use_notice = _FirstUseNotice()
event.register("numba:compile", _first_use_notice)


@contextmanager
def observe_compilation(before: Callable[[], None], after: Callable[[], None]) -> Iterator[None]:
    """Run the callbacks around each compilation, including nested ones but not cache loads."""

    class Listener(event.Listener):
        def on_start(self, _: object) -> None:
            before()

        def on_end(self, _: object) -> None:
            after()

    _first_use_notice.is_pending = False  # the caller notifies the user
    with event.install_listener("numba:compile", Listener()):
        yield


def _list_field_names(numba_types: Any) -> list[Any]:
    """Return the fields of named tuples, recursively. A Numba type's name omits them."""
    return [
        (getattr(item, "fields", None), _list_field_names(item))
        for item in numba_types
        if isinstance(item, numba.types.BaseTuple)
    ]


def _hash_strings(*parts: str) -> str:
    return hashlib.sha256("".join(parts).encode()).hexdigest()[:12]
