import re
from pathlib import Path

import skuncertain

project = "skuncertain"
copyright = "The skuncertain developers"
release = skuncertain.__version__

extensions = [
    "sphinx.ext.autodoc",
    "sphinx.ext.autosummary",
    "matplotlib.sphinxext.plot_directive",
    "myst_parser",
    "numpydoc",
    "sphinx_gallery.gen_gallery",
]
templates_path = ["_templates"]
exclude_patterns = ["_build", "_templates"]
default_role = "literal"

autodoc_typehints = "none"
numpydoc_show_class_members = False
toc_object_entries_show_parents = "hide"
plot_formats = [("png", 100)]
plot_html_show_formats = plot_html_show_source_link = False
plot_rcparams = {"figure.figsize": (6, 4), "figure.constrained_layout.use": True}
plot_apply_rcparams = True
sphinx_gallery_conf = {
    "examples_dirs": "../examples",
    "gallery_dirs": "auto_examples",
    "download_all_examples": False,
}

html_theme = "pydata_sphinx_theme"
html_title = "skuncertain"
html_static_path = ["_static"]
html_css_files = ["site.css"]
html_sidebars = {"index": []}
html_show_sourcelink = False
html_theme_options = {
    "navbar_align": "left",
    "navbar_end": ["changelog-link", "theme-switcher"],
}


def relink(match):
    """Link to a page of the manual. Any other file has no page, so only name it."""
    text, target = match.groups()
    if target.startswith("docs/"):
        return f"[{text}]({target.removeprefix('docs/')})"
    return f"`{target}`"


def read_changelog(app, page, source):
    if page == "changelog":
        path = Path(__file__).parents[1] / "CHANGELOG.md"
        app.env.note_dependency(path)
        relative_link = r"\[([^]]+)]\(([\w./-]+)\)"
        source[0] = re.sub(relative_link, relink, path.read_text(encoding="utf-8"))


def setup(app):
    app.connect("source-read", read_changelog)
