site_name: threadloader
strict: true
theme: readthedocs
hooks: [.ci/site.py]
validation:
  anchors: info
markdown_extensions:
  - toc: # GitHub's anchors, so that one link serves both
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            merge_init_into_class: true
            show_root_heading: true
            show_bases: false
            show_source: false
            members_order: source
            separate_signature: true
            show_signature_annotations: true
            filters: ["!^_"]
            docstring_options:
              warn_missing_types: false
