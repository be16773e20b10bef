site_name: yolo_dali
# The site has the repository's own layout, so that each link also works in the plain files.
docs_dir: .
site_dir: build/site
use_directory_urls: false
exclude_docs: |
  /*
  !/README.md
  !/CHANGELOG.md
  !/CONTRIBUTING.md
  !/assets/
  !/docs/
  !/examples/
  !/harness/
  !/yolo_dali/
  __pycache__/
  *.so
strict: true
validation:
  omitted_files: warn
  unrecognized_links: warn
  links: {anchors: warn}

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]

markdown_extensions:
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

plugins:
  - search
  - same-dir
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_bases: false
            show_source: false
            show_labels: false
            separate_signature: true
            merge_init_into_class: true
            inherited_members: [device]
            members_order: source
            filters: ["!^_"]
            docstring_section_style: list

nav:
  - README.md
  - docs/tutorial.md
  - Tasks:
      - docs/scripts.md
      - docs/capture-loop.md
      - docs/tracking.md
      - docs/archive.md
      - docs/camera-service.md
      - docs/counting.md
      - docs/handing-on.md
      - docs/second-stage.md
      - docs/dali-graph.md
      - docs/serving.md
      - docs/parity.md
      - docs/troubleshooting.md
  - Reference:
      - docs/install.md
      - docs/api.md
      - examples/README.md
      - docs/files.md
      - docs/streams.md
      - docs/inputs.md
      - docs/detect.md
      - docs/results.md
      - docs/migrating.md
      - docs/performance.md
      - CHANGELOG.md
  - For contributors:
      - CONTRIBUTING.md
      - docs/architecture.md
