site_name: separa
site_description: Statistical pattern recognition for labeled tables and images
strict: true
# With these two settings, site/index.html opens from disk and fetches nothing.
use_directory_urls: false
theme:
  name: readthedocs
  highlightjs: false
  navigation_depth: 3
extra_css: [style.css]
exclude_docs: |
  *.py
  __pycache__

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight: {noclasses: true}
  - pymdownx.superfences

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            extensions: [docs/api_extension.py]
            docstring_style: numpy
            docstring_section_style: list
            docstring_options: {warn_unknown_params: false, warn_missing_types: false}
            filters: ["!^_"]
            heading_level: 3
            inherited_members: true
            merge_init_into_class: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false

nav:
  - index.md
  - Getting started:
      - Tutorial: tutorial.md
      - Choosing a method: choosing.md
  - User guide:
      - Command line: command.md
      - Reading data: data.md
      - Images: images.md
      - Evaluation and reports: evaluation.md
      - Data leakage: leakage.md
      - Model files: model-file.md
      - Dask and GPU: backends.md
  - Methods:
      - Recognizer: recognizer.md
      - Feature selection: selection.md
      - Dimensionality reduction: projection.md
      - Classifiers: classifiers.md
      - Neighbors and k-means: neighbors.md
      - Density estimation: densities.md
  - Reference:
      - API: api.md
      - Limits: limits.md
      - Benchmarks: benchmarks.md
  - Internals:
      - Architecture and contributing: contributing.md
      - The pairwise engine: engine.md
      - Derivations: derivations.md
