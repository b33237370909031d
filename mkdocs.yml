site_name: jaxckpt
theme:
  name: readthedocs
exclude_docs: "*.py"
validation:
  omitted_files: warn
  anchors: warn

nav:
  - index.md
  - tutorial.md
  - from-orbax.md
  - recipes.md
  - Checkpoints:
      - saving.md
      - lazy.md
      - training.md
      - local-tier.md
      - run-folders.md
      - many-hosts.md
      - object-stores.md
      - other-formats.md
      - mappings.md
      - transfer.md
      - cli.md
  - Old models:
      - legacy.md
      - old-models.md
      - migrating.md
  - Evidence:
      - performance.md
      - reliability.md
      - compatibility.md
  - Reference:
      - api.md
      - format.md
      - architecture.md

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            show_root_heading: true
            show_source: false
            filters: ["!^_"]
