"""The public names, which are lazy imports."""

import subprocess
import sys

import separa


def test_packages_document_and_export_only_public_names():
    script = """
import importlib, pydoc
packages = "classifiers density images io neighbors preprocessing projection selection workflow"
for name in packages.split():
    package, imported = importlib.import_module(f"separa.{name}"), {}
    text = pydoc.render_doc(package, renderer=pydoc.plaintext)
    exec(f"from separa.{name} import *", imported)
    del imported["__builtins__"]
    print(*(name if f" {name}(" in text else f"{name}?" for name in imported))
"""
    output = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert sorted(output.split()) == separa.__all__
