"""Reading the code of the manual's pages, so that tests can run it as it is printed."""

import doctest
import re
import textwrap
from pathlib import Path

DOCS = Path(__file__).parents[1] / "docs"


def sections(page):
    """Return the text of each section of a page, by its title."""
    text = (DOCS / f"{page}.rst").read_text(encoding="utf-8")
    _, *parts = re.split(r"^(.+)\n-{4,}\n", text, flags=re.M)
    return dict(zip(parts[::2], parts[1::2], strict=True))


def blocks(page, directive, section=None):
    """Return the body of each such directive on a page, without its options."""
    if section is None:
        text = (DOCS / f"{page}.rst").read_text(encoding="utf-8")
    else:
        text = sections(page)[section]
    pattern = rf"^\.\. {directive}\n(?:   .+\n)*\n((?:   .*\n|\n)+)"
    return [textwrap.dedent(body).strip() for body in re.findall(pattern, text, re.M)]


def run_recipe(title):
    """Run a recipe on its own, and return the names that it defines."""
    examples = doctest.DocTestParser().get_examples(sections("recipes")[title])
    code = [example.source for example in examples]
    names = {"__name__": "recipe"}
    exec("\n".join(code + blocks("recipes", "code-block:: python", title)), names)
    return names
