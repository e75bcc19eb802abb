# Zensical builds the manual from this. `make docs` first copies the pages into build/pages, laid out as they are in the
# repository, so that their links hold in both.
site_name: sdjax
site_description: Speculative decoding for language models, in JAX
docs_dir: build/pages
site_dir: build/site
use_directory_urls: false # The site then also opens from a folder.

theme:
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight]
  palette:
    - { media: "(prefers-color-scheme: light)", scheme: default }
    - { media: "(prefers-color-scheme: dark)", scheme: slate }

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      slugify: !!python/object/apply:pymdownx.slugs.slugify { kwds: { case: lower } } # as GitHub's anchors

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            allow_inspection: false
            extensions: [docs/fenced_examples.py]
            filters: ["!^_"]
            docstring_options: { warn_unknown_params: false, warn_missing_types: false } # for overloads
            docstring_section_style: list
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_root_heading: true
            show_source: false

nav:
  - Start:
      - Overview: README.md
      - docs/installing.md
      - docs/tutorial.md
      - docs/from-vllm.md
  - Generate:
      - docs/speculation.md
      - docs/quantization.md
      - docs/images.md
      - docs/structured-outputs.md
      - docs/engine.md
      - docs/compiling.md
  - Serve:
      - docs/server.md
      - docs/agents.md
      - docs/gpu.md
      - docs/parallelism.md
      - docs/replicas.md
  - Train:
      - docs/sleep.md
      - docs/lora.md
      - docs/training.md
      - docs/lm-eval-and-trl.md
  - Experiment:
      - docs/tracing.md
      - docs/comparing.md
      - docs/research.md
      - docs/drafters.md
      - docs/acceptance.md
      - docs/proposers.md
      - docs/by-hand.md
  - Look up:
      - docs/api.md
      - docs/models.md
      - docs/limits.md
      - docs/performance.md
      - benchmarks/README.md
  - Reference:
      - docs/reference-sdjax.md
      - docs/reference-spec.md
      - docs/reference-bench.md
      - docs/reference-train.md
      - docs/reference-serve.md
  - Develop:
      - docs/architecture.md
      - CONTRIBUTING.md
      - CHANGELOG.md
