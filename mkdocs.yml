site_name: sfda_lightning
strict: true
theme:
  name: readthedocs
  highlightjs: false
hooks: [docs/formulas.py]
exclude_docs: |
  *.py
  __pycache__/
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
markdown_extensions:
  - pymdownx.arithmatex: {generic: true}
  - pymdownx.highlight: {noclasses: true}
  - pymdownx.superfences:
      custom_fences:
        - {name: math, class: arithmatex, format: !!python/name:pymdownx.superfences.fence_div_format ""}
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            merge_init_into_class: true
            separate_signature: true
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            filters: ["!^_", "!^on_"]
nav:
  - index.md
  - Using it:
      - adapt.md
      - labels.md
      - command.md
      - models.md
      - data.md
      - report.md
      - trainer.md
      - views.md
      - wandb.md
  - Methods:
      - choosing.md
      - methods/consensus.md
      - methods/source.md
      - methods/shot.md
      - methods/aad.md
      - methods/crco.md
      - methods/ebpr.md
      - methods/adabn.md
      - methods/tent.md
      - methods/nrc.md
      - methods/adacontrast.md
      - guide.md
      - uneven-classes.md
      - methods/settings.md
      - own-method.md
  - Benchmarks:
      - benchmarks-data.md
      - reproduce.md
      - results.md
      - tuning.md
      - stress.md
      - speed.md
  - Reference:
      - glossary.md
      - limits.md
      - formats.md
      - api/models.md
      - api/methods.md
      - api/data.md
      - api/callbacks.md
      - api/target.md
      - api/functional.md
      - api/experiments.md
      - code.md
