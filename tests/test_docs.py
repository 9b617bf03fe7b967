"""The manual: its code runs, its links resolve, and its reference is complete."""

import inspect
import re
from pathlib import Path

import jax
import matplotlib.pyplot as plt
import pytest

import jaxkde

ROOT = Path(__file__).parents[1]
PAGES = {page.name: page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]}
REFERENCE = PAGES["reference.md"].read_text(encoding="utf-8")


def blocks(name):
    return re.findall(r"^```(\w*)\n(.*?)^```", PAGES[name].read_text("utf-8"), re.M | re.S)


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in PAGES if blocks(name)])
@pytest.mark.optimised
def test_code_runs(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    plt.switch_backend("agg")
    namespace = {}
    for language, code in blocks(name):
        if (name, language) != ("README.md", "sh"):  # .ci/run runs that one.
            assert language == "python"
            with jax.numpy_rank_promotion("allow"):
                exec(code, namespace)
    plt.close("all")


@pytest.mark.parametrize("name", PAGES)
def test_links_resolve(name):
    for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", PAGES[name].read_text("utf-8")):
        target = PAGES[name].parent / (path or name)
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w-]", "", h.lower().replace(" ", "-")) for h in headings]


def public_names(module):
    for name in module.__all__:
        item = getattr(module, name)
        yield name
        if inspect.ismodule(item):
            yield from public_names(item)
        elif inspect.isfunction(item):
            yield from (p for p in inspect.signature(item).parameters)
        elif name in ("Status", "Reason"):
            yield from item.__members__
        elif name != "Kernel":  # A user only constructs one.
            yield from vars(item).keys() | item.__annotations__.keys()


def test_the_reference_has_every_public_name():
    documented = set(re.findall(r"\w+", " ".join(re.findall(r"`([^`]+)`", REFERENCE))))
    names = {name for name in public_names(jaxkde) if not name.startswith(("_", "tree_"))}
    assert {"hdr_levels", "marron_wand", "progress", "FALLBACK"} <= names
    assert not names - documented
