site_name: eqtrain
theme:
  name: readthedocs
  highlightjs: false
hooks: [docs/hooks.py]
extra_css: [style.css]
exclude_docs: |
  *.py
  __pycache__/
use_directory_urls: false
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - index.md
  - Learn: [tutorial.md, photos.md, how-to.md, porting.md, faq.md]
  - Recipes: [classify.md, regress.md, vae.md, superres.md, particles.md, originals.md]
  - Training: [step.md, runs.md, steering.md, configuration.md, finetuning.md, reports.md, export.md]
  - Data: [data.md, sampling.md, images.md, formats.md]
  - Scaling up: [sharding.md, accelerators.md, clusters.md, ops.md]
  - Reference: [api.md, vision.md, models.md, stored.md]
  - Project: [benchmarks.md, changelog.md, compatibility.md, contributing.md]

markdown_extensions:
  - pymdownx.highlight: { noclasses: true }
  - pymdownx.superfences
  - toc: { permalink: true }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            extensions: [docs/fencing.py]
            heading_level: 3
            filters: ["!^_", "^__call__$"]
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
            docstring_section_style: list
            line_length: 88
