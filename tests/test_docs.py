"""The manual's examples run, and its output, options, paths and limits match the code."""

import re
import shlex
import shutil
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest

import separa
from separa.cli.app import COMMANDS, run
from separa.cli.demo import write_demo_data
from separa.io import limits
from separa.workflow.model_search import registry

ROOT = Path(__file__).parents[1]
README, DOCS = ROOT / "README.md", ROOT / "docs"
TUTORIAL, CONTRIBUTING = DOCS / "tutorial.md", DOCS / "contributing.md"
PAGES = sorted(DOCS.glob("*.md"))


def read_text(path):
    return path.read_text(encoding="utf-8")


def find_code_blocks(page, *languages):
    """Return (language, code) pairs. The code is padded so that tracebacks give the page's line."""
    text = read_text(page)
    return [
        (match[1], "\n" * text.count("\n", 0, match.start(2)) + match[2])
        for match in re.finditer(r"^```(\w+)\n(.*?)^```", text, re.MULTILINE | re.DOTALL)
        if match[1] in languages
    ]


def find_contributing_example(path):
    blocks = find_code_blocks(CONTRIBUTING, "python")
    (code,) = [code for _, code in blocks if f"# In separa/{path}\n" in code]
    return code


def split_command(line):
    return shlex.split(line, comments=True)


def mask_numbers(text):
    """Return the set of lines without numbers, which can depend on the processor's rounding."""
    return {re.sub(r"[\d.\s─]+", " ", line) for line in text.splitlines() if line}


@pytest.fixture
def run_page(tmp_path, monkeypatch):
    """Return a function that runs a page's code blocks in order, in an empty directory."""
    monkeypatch.chdir(tmp_path)

    def run_blocks(page, *languages):
        namespace = {}
        for language, code in find_code_blocks(page, *languages):
            if language == "python":
                exec(compile(code, page, "exec"), namespace)
                continue
            for program, *arguments in filter(None, map(split_command, code.splitlines())):
                if program == "cd":
                    monkeypatch.chdir(*arguments)
                elif program != "pip":
                    assert (program, run(arguments)) == ("separa", 0), arguments

    return run_blocks


def assert_output_matches(page, captured):
    actual = mask_numbers("".join(captured))
    for _, expected in find_code_blocks(page, "text"):
        assert mask_numbers(expected) <= actual


def test_readme_examples_run(run_page):
    write_demo_data(Path())
    wine = read_text(Path("wine.csv"))
    Path("parts.csv").write_text(wine.replace("cultivar", "grade"), encoding="utf-8")
    shutil.copy("wine.csv", "new.csv")
    run_page(README, "sh", "python")
    assert len(read_text(Path("predictions.csv")).splitlines()) == len(wine.splitlines())


def test_tutorial_output_matches(run_page, capsys):
    run_page(TUTORIAL, "sh", "python")
    assert_output_matches(TUTORIAL, capsys.readouterr())


@pytest.mark.parametrize(
    "page",
    [p for p in PAGES if find_code_blocks(p, "python") and p not in (TUTORIAL, CONTRIBUTING)],
    ids=lambda page: page.stem,
)
def test_python_examples_run(page, run_page, capsys):
    run_page(page, "python")
    if page.stem in ("data", "leakage"):
        assert_output_matches(page, capsys.readouterr())


@pytest.mark.parametrize(
    ("path", "registry_name"),
    [
        ("selection/criteria/registry.py", "CRITERIA"),
        ("_engine/kernel_density/kernels.py", "DENSITY_KERNELS"),
        ("_engine/distances/metrics.py", "DISTANCE_METRICS"),
    ],
)
def test_contributing_example_adds_one_registry_entry(path, registry_name):
    module = import_module("separa." + path.removesuffix(".py").replace("/", "."))
    namespace = {"__name__": module.__name__}
    exec(read_text(Path(module.__file__)) + find_contributing_example(path), namespace)
    assert len(namespace[registry_name]) == len(getattr(module, registry_name)) + 1


def test_contributing_candidate_is_selected(monkeypatch, rng):
    namespace = {}
    exec(find_contributing_example("workflow/model_search/nearest_mean.py"), namespace)
    monkeypatch.setattr(registry, "CANDIDATE_TYPES", [namespace["NearestMeanCandidate"]])
    monkeypatch.setattr(registry, "REPRESENTATION_PROPOSERS", [namespace["propose_lda"]])
    y = np.arange(600) % 2
    # Correlated noise hides the class means unless LDA whitens it.
    X = rng.normal(size=(600, 60)) + 5 * rng.normal(size=(600, 20)) @ rng.normal(size=(20, 60))
    X[:, 0] += 8 * y
    summary = separa.Recognizer().fit(X, y).summary_
    assert "a nearest-mean classifier, on the LDA projection" in summary


def test_contributing_paths_exist():
    paths = re.findall(r"`(\w+/(?:[\w/]+(?:/|\.py))?)`", read_text(CONTRIBUTING))
    bases = ROOT, ROOT / "src/separa"
    missing = {path for path in paths if not any((base / path).exists() for base in bases)}
    assert missing <= {"site/"}  # a build output


def test_documented_options_exist(capsys):
    for command in COMMANDS:
        run([command, "--help"])
    options = set(re.findall(r"--[a-z-]+", capsys.readouterr().out))
    for page in (README, *PAGES):
        for line in re.findall(r"(?:^|`)separa [^`\n]+", read_text(page), re.MULTILINE):
            assert set(re.findall(r"--[a-z][a-z-]+", line)) <= options, page.name


def test_api_page_lists_every_public_name():
    assert sorted(re.findall(r"::: separa\.(\w+)", read_text(DOCS / "api.md"))) == separa.__all__


def test_readme_links_to_every_page_and_no_missing_file():
    linked = {ROOT / path for path in re.findall(r"\]\((docs/[^)#]+)", read_text(README))}
    assert set(PAGES) - linked == {DOCS / "index.md"}
    assert [path for path in linked if not path.exists()] == []


def test_documented_file_limits_match_constants():
    text = read_text(DOCS / "limits.md")
    assert f"{limits.MAX_TABLE_VALUES:,} values" in text
    assert f"{limits.MAX_TABLE_COLUMNS:,} columns" in text
    assert f"{limits.MAX_LINE_LENGTH:,} characters" in text
    assert f"{limits.MAX_SHEET_CELLS:,} cells" in text
    assert f"{limits.MAX_IMAGE_PIXELS:,} pixels" in text
    assert f"{limits.MAX_UNCOMPRESSED_BYTES >> 30} GiB uncompressed" in text
    assert f"compression ratio of {limits.MAX_COMPRESSION_RATIO}" in text
