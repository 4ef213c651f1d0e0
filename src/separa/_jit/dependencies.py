"""The dependency digest of an entry point, which is part of its compile cache key.

Numba freezes globals and closure variables into the machine code. The digest follows those objects
and not import statements, so it holds for any package layout and any import form.
"""

import dis
import hashlib
import re
import sys
from collections.abc import Collection, Iterator
from functools import cache, partial
from pathlib import Path
from types import CodeType, FunctionType, LazyImportType, MethodType, ModuleType
from typing import Any

import numpy as np
from numba.core.datamodel import DataModelManager

_IMPORT_NAME_OPCODE = dis.opmap["IMPORT_NAME"]
# Numba finds what these register by type, so no entry point refers to it by name.
_REGISTRATION_PATTERN = re.compile(r"\b(?:overload\w*|lower_\w+|register_model|type_callable)\(")


def compute_dependency_digest(function: Any, compiler_modules: Collection[str]) -> str:
    """Hash the code, constants and source files that ``function`` refers to, transitively.

    Of ``compiler_modules`` only the source is hashed, because their globals change at run time.
    """
    packages = {name.partition(".")[0] for name in (__name__, function.__module__)}
    visitor = _DependencyVisitor(packages, compiler_modules)
    visitor.visit(function)
    return hashlib.sha256(repr(visitor.tokens).encode()).hexdigest()


class _DependencyVisitor:
    """Serializes an object graph to ``tokens``, which are equal in every process."""

    def __init__(self, packages: Collection[str], compiler_modules: Collection[str]) -> None:
        self.tokens: list[Any] = [_hash_module_source(name) for name in compiler_modules]
        self._packages, self._compiler_modules = packages, compiler_modules
        self._visited: dict[Any, tuple[int, Any]] = {}

    def visit(self, value: Any, names: tuple[str, ...] = ()) -> None:
        """Append the tokens of ``value``. Of a module, only the attributes in ``names`` count."""
        if value is None or type(value) in (bool, int, float, str, bytes):
            self.tokens.append(value)
        elif isinstance(value, tuple | list):
            self.tokens.append(len(value))
            for item in (type(value), *value):
                self.visit(item, names)
        elif isinstance(value, dict):
            self.visit(list(value.items()), names)
        elif isinstance(value, set | frozenset):
            self.visit(sorted(value, key=repr), names)
        elif isinstance(value, np.ndarray):
            self.tokens.append((value.dtype, value.shape, value.tobytes()))
        elif isinstance(value, CodeType):
            self.tokens.append((value.co_code, value.co_names, value.co_exceptiontable))
            self.visit(value.co_consts)
        elif isinstance(value, ModuleType):
            self.tokens.append(value.__name__)
            if self._is_internal(value.__name__) and self._mark_visited((value, names), value):
                self._visit_globals(vars(value), names)
        elif isinstance(value, partial):
            self.visit((value.func, value.args, value.keywords), names)
        elif isinstance(value, MethodType):
            self.visit((value.__func__, value.__self__), names)
        elif isinstance(value, property):
            self.visit(value.fget)
        elif isinstance(value, FunctionType):
            self._visit_function(value)
        elif isinstance(value, type):
            self._visit_class(value)
        elif hasattr(value, "__wrapped__"):  # an intrinsic, an entry point or a cached function
            self.visit(value.__wrapped__)
        elif isinstance(value, DataModelManager):  # in register_model; its repr is an address
            pass
        elif not self._is_internal(type(value).__module__):
            self.tokens.append(repr(value))
        elif self._mark_visited(id(value), value):
            self.visit((type(value), object.__getstate__(value)), names)

    def _visit_function(self, function: FunctionType) -> None:
        code, namespace = function.__code__, function.__globals__
        self.tokens.append((namespace.get("__name__"), code.co_qualname))
        if not self._mark_visited(id(function), function):
            return
        self.visit(vars(function))  # the compile options, or __wrapped__
        if self._visit_source(namespace.get("__name__", "")):
            blocks = list(_iterate_code(code))
            names = tuple(dict.fromkeys(name for block in blocks for name in block.co_names))
            closure = [cell.cell_contents for cell in function.__closure__ or ()]
            imports = [module for block in blocks for module in _run_imports(block, namespace)]
            defaults = function.__defaults__, function.__kwdefaults__
            self.visit((code, closure, imports, defaults), names)
            self._visit_globals(namespace, names)

    def _visit_class(self, cls: type) -> None:
        self.tokens.append((cls.__module__, cls.__qualname__))
        if self._visit_source(cls.__module__) and self._mark_visited(id(cls), cls):
            self.visit(cls.__bases__)
            for name, member in list(vars(cls).items()):
                is_method = isinstance(member, FunctionType) and not name.startswith("__annotate")
                if is_method or not name.startswith(("__", "_abc_")):
                    self.visit((name, member))

    def _visit_source(self, module_name: str) -> bool:
        """Append an internal module's source, and return whether to visit its objects."""
        if not self._is_internal(module_name):
            return False
        if module_name not in self._visited:
            self._mark_visited(module_name, None)
            self.tokens.append(_hash_module_source(module_name))
            if names := _list_registration_names(_read_module_source(module_name)):
                self.visit(sys.modules[module_name], names)
        return True

    def _visit_globals(self, namespace: dict[str, Any], names: tuple[str, ...]) -> None:
        for name in names:
            if name in namespace and not name.startswith("__"):
                if isinstance(namespace[name], LazyImportType):  # Numba does not resolve these
                    namespace[name] = namespace[name].resolve()
                self.tokens.append(name)
                self.visit(namespace[name], names)

    def _is_internal(self, module_name: str) -> bool:
        package = module_name.partition(".")[0]
        return package in self._packages and module_name not in self._compiler_modules

    def _mark_visited(self, key: Any, value: Any) -> bool:
        """Return whether ``key`` is new. Storing ``value`` keeps its id from being reused."""
        is_new = key not in self._visited
        self.tokens.append(self._visited.setdefault(key, (len(self._visited), value))[0])
        return is_new


@cache
def _read_module_source(module_name: str) -> str:
    """Return a loaded module's source, or "" if it has no file."""
    path = getattr(sys.modules.get(module_name), "__file__", None)
    return Path(path).read_text(encoding="utf-8") if path else ""


def _hash_module_source(module_name: str) -> str:
    return hashlib.sha256(_read_module_source(module_name).encode()).hexdigest()


@cache
def _list_registration_names(source: str) -> tuple[str, ...]:
    """Return every identifier of a module that registers overloads or types with Numba."""
    has_registrations = "numba" in source and _REGISTRATION_PATTERN.search(source)
    return tuple(dict.fromkeys(re.findall(r"\w+", source))) if has_registrations else ()


def _iterate_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iterate_code(constant)


def _run_imports(code: CodeType, namespace: dict[str, Any]) -> Iterator[ModuleType]:
    """Yield the modules that a function body imports, as an intrinsic's may."""
    if _IMPORT_NAME_OPCODE in code.co_code[::2]:
        steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
        for level, from_list, step in zip(steps, steps[1:], steps[2:], strict=False):
            if step.opcode == _IMPORT_NAME_OPCODE:
                yield __import__(step.argval, namespace, None, from_list.argval, level.argval)
