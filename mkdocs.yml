# `make docs`. The first page, the reference and the order of the pages come from docs/hooks.py.
site_name: covey
site_dir: build/docs
strict: true
use_directory_urls: false
hooks: [docs/hooks.py]
exclude_docs: |
  *.py
  __pycache__/
theme:
  name: readthedocs
  highlightjs: false  # the site loads nothing from elsewhere
extra_css: [style.css]
plugins:
  - search:
      min_search_length: 2
markdown_extensions:
  - pymdownx.highlight:
      noclasses: true
  - pymdownx.superfences
  - sane_lists
  - toc:
      permalink: true
      toc_depth: 3
validation:
  links:
    absolute_links: warn
    anchors: warn
    unrecognized_links: warn
