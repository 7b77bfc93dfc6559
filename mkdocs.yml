site_name: Feedline
site_description: Fast, exactly resumable training batches for any array framework
site_dir: build/site
# The built pages then open from disk too.
use_directory_urls: false
exclude_docs: _site/
hooks: [docs/_site/repository_pages.py]
watch: [README.md, src/feedline]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
not_in_nav: |
  examples/*
  LICENSE.md

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections, toc.follow]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
    - media: "(prefers-color-scheme: dark)"
      scheme: slate

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            extensions: [docs/_site/argument_tables.py]
            docstring_style: null
            filters: ["!^_"]
            inherited_members: true
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            line_length: 88
            show_bases: false
            show_labels: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

nav:
  - Home: index.md
  - Tutorial: tutorial.md
  - Guides:
      - usage.md
      - files.md
      - storage.md
      - streams.md
      - batches.md
      - recipes.md
      - images.md
      - audio.md
      - video.md
      - tokens.md
      - distributed.md
      - devices.md
      - trainers.md
      - pytorch.md
      - tuning.md
      - troubleshooting.md
  - Reference:
      - API:
          - api.md
          - api/loader.md
          - api/data.md
          - api/batches.md
          - api/vision.md
          - api/media.md
          - api/integrations.md
          - api/compat.md
      - Rules and limits:
          - guarantees.md
          - reference/loader.md
          - reference/files.md
          - formats.md
          - reference/storage.md
          - reference/streams.md
          - reference/tokens.md
          - image-details.md
          - reference/media.md
          - reference/trainers.md
          - reference/pytorch.md
          - migration.md
      - glossary.md
  - About:
      - comparison.md
      - benchmarks.md
      - architecture.md
      - reference/stored-formats.md
      - CHANGELOG.md
      - CONTRIBUTING.md
