# `make manual` builds the manual into site/. Any warning, such as for a broken link or anchor, fails the build.
site_name: hotlap
site_description: Reinforcement learning in PyTorch, with whole training steps compiled
strict: true
use_directory_urls: false # so that the pages also open from the disk
exclude_docs: |
  *.py
  __pycache__/

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false # Web fonts would come from another host.
  features: [content.code.copy, navigation.footer, navigation.sections]
  palette:
    - { media: "(prefers-color-scheme: light)", scheme: default, primary: deep orange }
    - { media: "(prefers-color-scheme: dark)", scheme: slate, primary: deep orange }

markdown_extensions:
  - pymdownx.superfences
  - toc: { permalink: true, toc_depth: 3 }

hooks: [docs/hooks.py]

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_style: google
            docstring_section_style: list
            heading_level: 3
            filters: ["!^_", "!^model_(config|post_init)$"]
            members_order: source
            merge_init_into_class: true
            show_if_no_docstring: true # so that every field of a class is listed
            show_labels: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

nav:
  - Home: index.md
  - Start:
      - quickstart.md
      - concepts.md
      - usage.md
      - settings.md
      - migrating.md
  - Guides:
      - Environments:
          - environments.md
          - adapters.md
          - games.md
      - Algorithms:
          - choosing.md
          - ppo.md
          - off-policy.md
          - imitation.md
          - logs.md
          - goals.md
          - symmetry.md
          - exploration.md
          - networks.md
      - Results:
          - runs.md
          - experiments.md
          - evaluation.md
          - reports.md
          - metrics.md
          - exports.md
      - Your own code:
          - callbacks.md
          - extending.md
          - algorithms.md
      - Speed and scale:
          - profiling.md
          - compilation.md
          - gpu.md
          - workers.md
          - scaling.md
  - Tasks:
      - classic.md
      - atari.md
      - locomotion.md
      - own-robot.md
      - terms.md
      - terrain.md
      - tracking.md
      - hardware.md
      - driving.md
      - city.md
      - mahjong.md
  - Reference:
      - reference.md
      - api.md
      - benchmarks.md
      - architecture.md
      - contributing.md
