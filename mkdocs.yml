site_name: aggbench
site_dir: build/site
use_directory_urls: false  # So that the pages open as files, with no server.
extra_css: [site.css]
hooks: [scripts/generate_pages.py]
watch: [README.md, aggbench, cli]

theme:
  name: material
  font: false  # The theme would load its fonts from another host.
  features: [content.code.copy, navigation.footer, navigation.sections, toc.follow]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            filters: public
            line_length: 80
            members_order: [__all__, source]
            merge_init_into_class: true
            docstring_section_style: list
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false

nav:
  - Home: index.md
  - Tutorials:
      - tutorials/choose.md
      - tutorials/integrate.md
      - tutorials/publish.md
  - Choosing a strategy:
      - advising.md
      - strategies.md
      - command-line.md
      - predicting.md
      - networks.md
      - comparing.md
      - result-format.md
  - Training with it:
      - training.md
      - fsdp.md
      - integrations.md
      - recording.md
      - library.md
      - statistics.md
      - writing-a-strategy.md
      - gpu.md
      - migrating.md
      - upgrading.md
  - Background:
      - performance.md
      - measurements.md
      - cost-model.md
      - architecture.md
      - contributing.md
  - Reference:
      - reference/commands.md
      - reference/strategies.md
      - reference/aggbench.md
      - reference/training.md
      - reference/integrations.md
      - reference/comm.md
      - reference/stats.md
      - reference/parts.md
      - reference/topology.md
      - reference/testing.md
      - reference/result-file.md
