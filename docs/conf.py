"""Build the manual from the repository's root: ``sphinx-build -W -c docs . build/manual``."""

project = "tdoanet"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon", "sphinxcontrib.programoutput"]
include_patterns = ["README.md", "CHANGELOG.md", "docs/**.md"]
root_doc = "docs/index"
default_role = "py:obj"
highlight_language = "text"
myst_heading_anchors = 3
suppress_warnings = ["misc.highlighting_failure", "ref.python"]
autodoc_default_options = {"member-order": "bysource"}
autodoc_inherit_docstrings = False
autodoc_typehints = "none"
napoleon_use_ivar = True
html_theme = "nature"
