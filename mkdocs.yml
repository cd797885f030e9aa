site_name: fasthuber
theme:
  name: mkdocs
  highlightjs: false
nav:
  - Guide: index.md
  - Big sparse data: sparse.md
  - Raw tables: tables.md
  - Standard errors: errors.md
  - Files, streams and clusters: big-data.md
  - Migrating: migrating.md
  - Methods: methods.md
  - Performance: performance.md
  - API: api.md
  - Architecture: architecture.md
  - Derivations: derivations.md
validation:
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_style: numpy
            docstring_options: {warn_unknown_params: false}
            heading_level: 3
            inherited_members: true
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false
