"""The compile cache key changes with each dependency of an entry point, and nothing else."""

import ast
import importlib
import inspect
import os
import shutil
import subprocess
import sys
import textwrap
from functools import cache
from pathlib import Path

from numba.core.dispatcher import Dispatcher

import separa
from separa._jit import compiler, dependencies

SOURCE_DIRECTORY = Path(separa.__file__).parent
HEADER = f"from {compiler.__name__} import jit_helper, jit_entry_point\n"
HELPER = "@jit_helper\ndef get_value():\n    return {}\n"
ENTRY = "@jit_entry_point\ndef run():\n    return {}\n"
FACTORY = """def create(captured):
    @jit_entry_point
    def run():
        return {}
    return run
"""
INTRINSIC = """from numba import extending, types
@extending.intrinsic
def emit(_):
    from ..second.values import VALUE
    return types.int64(), lambda context, *_: context.get_constant(types.int64, VALUE)
"""
OVERLOAD = """from numba.extending import overload
from ..second import values
def stub(): ...
@overload(stub)
def _():
    return lambda: values.VALUE
_ = None
"""
IMPORT = "from sample.second.values import get_value\n"
# Each returns what sample/second/constants.py or sample/second/values.py defines.
KERNEL_SOURCES = {
    "absolute": IMPORT + ENTRY.format("get_value()"),
    "alias": "from sample.second.values import get_value as f\n" + ENTRY.format("f()"),
    "dotted": "import sample.second.values\n" + ENTRY.format("sample.second.values.get_value()"),
    "module_alias": "import sample.second.values as v\n" + ENTRY.format("v.get_value()"),
    "relative": "from ..second import values\n" + ENTRY.format("values.get_value()"),
    "star": "from ..second.values import *\n" + ENTRY.format("get_value()"),
    "lazy_name": "lazy " + IMPORT + ENTRY.format("get_value()"),
    "lazy_module": "lazy import sample.second.values as v\n" + ENTRY.format("v.get_value()"),
    "constant": "from ..second.values import VALUE\n" + ENTRY.format("VALUE"),
    "array": "from ..second.values import ARRAY\n" + ENTRY.format("ARRAY[1000]"),
    "same_name": "from .values import get_value\n" + ENTRY.format("get_value()"),
    "later_helper": IMPORT
    + ENTRY.format("f()")
    + "@jit_helper\ndef f():\n    return get_value()\n",
    "captured": IMPORT + FACTORY.format("captured()") + "run = create(get_value)",
    "cycle": "from ..second import cycle\nZERO = 0\n" + ENTRY.format("cycle.get_value()"),
    "local_import": INTRINSIC + ENTRY.format("emit()"),
    "registered": OVERLOAD + ENTRY.format("stub()"),
    "fields": "from ..second.values import PAIR\nARGUMENTS = [(PAIR,)]\n"
    "@jit_entry_point\ndef run(pairs):\n    return pairs[0].a\n",
}
RUN_KERNELS = f"""
from importlib import import_module
for name in {list(KERNEL_SOURCES)}:
    module = import_module("sample.first." + name)
    print(name, module.run(*getattr(module, "ARGUMENTS", ())), len(module.run.stats.cache_hits))
"""


def write_module(directory, name, source):
    path = directory / "sample" / f"{name}.py"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(HEADER + source)


def write_values(directory, value, field_names):
    write_module(directory, "second/constants", f"VALUE = {value}")
    source = f"""import collections, numpy
from .constants import VALUE
ARRAY = numpy.zeros(2000, int)
ARRAY[1000] = VALUE
Pair = collections.namedtuple("Pair", {field_names!r})
PAIR = Pair(1, 2)
"""
    write_module(directory, "second/values", source + HELPER.format(value))


def run_python(script, directory, **environment):
    command = [sys.executable, "-B", "-c", script]
    output = subprocess.check_output(command, cwd=directory, env=os.environ | environment)
    return output.decode().splitlines()


def test_edit_invalidates_entry_points_for_every_import_form(tmp_path):
    def check_entry_points(value, hit_count):
        expected = [f"{name} {value} {hit_count}" for name in KERNEL_SOURCES]
        assert run_python(RUN_KERNELS, tmp_path, NUMBA_CACHE_DIR=str(tmp_path)) == expected

    for name, source in KERNEL_SOURCES.items():
        write_module(tmp_path, f"first/{name}", source)
    imports = "from ..second import values\n"
    write_module(tmp_path, "first/values", imports + HELPER.format("values.get_value()"))
    imports += "import sample.first.cycle\n"
    expression = "values.get_value() + sample.first.cycle.ZERO"
    write_module(tmp_path, "second/cycle", imports + HELPER.format(expression))
    write_values(tmp_path, 1, "a b")
    write_module(tmp_path, "second/__init__", "UNRELATED = 1")
    check_entry_points(value=1, hit_count=0)
    write_module(tmp_path, "second/__init__", "UNRELATED = 2")
    check_entry_points(value=1, hit_count=1)
    write_values(tmp_path, 2, "b a")
    check_entry_points(value=2, hit_count=0)


def test_edit_between_import_and_first_call_does_not_cache_stale_code(tmp_path):
    write_module(tmp_path, "module", HELPER.format(1) + ENTRY.format("get_value()"))
    edit = "p = Path(m.__file__); p.write_text(p.read_text().replace('return 1', 'return 2'))"
    script = "from pathlib import Path; import sample.module as m; {}; print(m.run())"
    assert run_python(script.format(edit), tmp_path) == ["1"]
    assert run_python(script.format("pass"), tmp_path) == ["2"]


def compute_digest(entry_point):
    return dependencies.compute_dependency_digest(entry_point.py_func, (compiler.__name__,))


@cache
def list_compiled_modules():
    names = [
        ".".join(path.relative_to(SOURCE_DIRECTORY.parent).with_suffix("").parts)
        for path in sorted(SOURCE_DIRECTORY.rglob("*.py"))
        if any(
            mark in path.read_text("utf-8")
            for mark in ("@jit_entry_point", "@jit_helper", "@intrinsic")
        )
    ]
    return [importlib.import_module(name) for name in names]


@cache
def list_entry_points():
    """Return the module-level entry points, and variants from each factory."""
    from separa._engine.distances import dense
    from separa._engine.kernel_density.kernels import DENSITY_KERNELS
    from separa._engine.kernel_density.summation import add_product, compile_kernel_sum
    from separa._engine.neighbor_search import filters, reductions, traversal, tree
    from separa._jit.simd import finalize_sqrt

    entry_points = [
        value
        for module in list_compiled_modules()
        for value in vars(module).values()
        if isinstance(value, Dispatcher)
    ]
    reducers = [value for name, value in vars(reductions).items() if name.startswith("push")]
    entry_points += map(reductions.compile_pair_reduction, reducers)
    entry_points += map(tree.compile_leaf_packing, filters.DISTANCE_FILTERS)
    entry_points += [
        traversal.compile_traversal(power, reducer)
        for power in filters.DISTANCE_FILTERS
        for reducer in reducers
    ]
    entry_points.append(dense.compile_rbf_activation(add_product))
    for spec in DENSITY_KERNELS.values():
        entry_points.append(compile_kernel_sum(add_product, finalize_sqrt, spec.profile, True))
    return list(dict.fromkeys(entry_points))


def get_closure_values(function):
    return tuple(cell.cell_contents for cell in function.__closure__ or ())


def test_entry_point_list_is_complete_and_digests_are_distinct():
    sources = [inspect.getsource(module) for module in list_compiled_modules()]
    entry_points = list_entry_points()
    code_ids = {id(entry_point.py_func.__code__) for entry_point in entry_points}
    assert len(code_ids) == sum(source.count("@jit_entry_point") for source in sources)
    variants = {(id(k.py_func.__code__), get_closure_values(k.py_func)) for k in entry_points}
    assert len(set(map(compute_digest, entry_points))) == len(variants)


@cache
def list_callees(function):
    """Return the package's functions that the source of ``function`` names."""
    scope = function.__globals__ | inspect.getclosurevars(function).nonlocals
    nodes = ast.walk(ast.parse(textwrap.dedent(inspect.getsource(function))))
    values = [inspect.unwrap(scope.get(node.id)) for node in nodes if isinstance(node, ast.Name)]
    return [
        value
        for value in values
        if inspect.isfunction(value)
        and value.__module__.startswith("separa.")
        and value.__module__ != compiler.__name__
    ]


def find_helpers(entry_point):
    helpers = [entry_point.py_func]
    for function in helpers:
        helpers += [callee for callee in set(list_callees(function)) if callee not in helpers]
    return helpers


def test_editing_any_helper_invalidates_every_entry_point_that_uses_it(monkeypatch):
    pair_count = 0
    for entry_point in list_entry_points():
        original_digest = compute_digest(entry_point)
        for function in find_helpers(entry_point):
            code = function.__code__
            with monkeypatch.context() as patch:
                patch.setattr(function, "__code__", code.replace(co_consts=(*code.co_consts, 7)))
                assert compute_digest(entry_point) != original_digest, (entry_point, function)
            pair_count += 1
    assert pair_count > 5 * len(list_entry_points())


def test_overloads_are_registered_in_the_module_that_defines_the_type():
    sources = [path.read_text("utf-8") for path in SOURCE_DIRECTORY.rglob("*.py")]
    (source,) = filter(dependencies._list_registration_names, sources)
    assert "register_model(" in source


def test_digests_are_stable_across_processes_and_unrelated_edits(tmp_path):
    ignore = shutil.ignore_patterns("__pycache__")
    shutil.copytree(SOURCE_DIRECTORY, tmp_path / "separa", ignore=ignore)
    for path in (tmp_path / "separa").rglob("__init__.py"):
        path.write_text(path.read_text("utf-8") + "UNRELATED = 1\n", "utf-8")
    script = f"""from runpy import run_path
tests = run_path({__file__!r})
print(*map(tests["compute_digest"], tests["list_entry_points"]()), sep="\\n")"""
    assert run_python(script, tmp_path) == list(map(compute_digest, list_entry_points()))
