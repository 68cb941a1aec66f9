# `make docs` builds the manual as a site, in build/site. The pages are also read on GitHub, so they use no
# syntax that only MkDocs knows.
site_name: tensorferry
site_description: Convert, save, restore and verify MaxText, Orbax and Hugging Face checkpoints
site_dir: build/site
# The site then also works when it is opened from a folder.
use_directory_urls: false

strict: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  icon:
    logo: material/ferry
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
      primary: teal
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
      primary: teal
  features:
    - content.code.copy
    - navigation.footer
    - navigation.sections
    - search.highlight
extra_css: [site.css]

markdown_extensions:
  - pymdownx.highlight:
      pygments_lang_class: true
  - pymdownx.superfences:
      custom_fences:
        - name: mermaid
          class: mermaid
          format: !!python/name:pymdownx.superfences.fence_code_format
  - toc:
      permalink: true
      # Headings get the anchors that GitHub gives them.
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}

nav:
  - Introduction: index.md
  - Install: install.md
  - Guides:
      - Fine-tune and serve: guides/fine-tune.md
      - Train a LoRA adapter: guides/lora.md
      - An existing Orbax script: guides/orbax-script.md
      - A pod with a bucket: guides/pod.md
      - My checkpoint does not load: guides/troubleshooting.md
  - Training:
      - maxtext.md
      - orbax.md
      - python.md
      - lora.md
      - scaling.md
  - Converting and checking:
      - commands.md
      - models.md
      - layouts.md
      - quantization.md
      - libraries.md
      - verify.md
      - recipes.md
  - Storage:
      - buckets.md
      - formats.md
      - commit.md
      - limits.md
  - Reference:
      - Command line: cli.md
      - Python API: api.md
      - glossary.md
      - compatibility.md
      - performance.md
  - Development:
      - architecture.md
      - contributing.md
