from keyedbatch._pointwise import Pointwise

project = "keyedbatch"
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]
default_role = "code"
myst_heading_anchors = 2
autodoc_typehints = "none"
autodoc_member_order = "bysource"
html_theme = "furo"
html_title = "keyedbatch"
html_static_path = ["static"]
html_css_files = ["wrap.css"]
html_show_copyright = False
rst_epilog = ".. |pointwise| replace:: " + ", ".join(
    f"``{name}``" for name in sorted(vars(Pointwise)) if name[0] != "_"
)
