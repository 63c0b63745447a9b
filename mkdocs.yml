site_name: torchcaffe
site_dir: build/site
strict: true
theme:
  name: readthedocs
  highlightjs: false
validation:
  omitted_files: warn
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_source: false
            show_root_toc_entry: false
            merge_init_into_class: true
            filters: ["!^_"]
nav:
  - index.md
  - Tutorials:
      - tutorials/classify.md
      - tutorials/fine-tune.md
      - tutorials/ship.md
      - errors.md
  - In PyTorch:
      - module.md
      - to-torch.md
      - preprocessing.md
      - performance.md
  - As in Caffe:
      - net.md
      - training.md
      - data.md
      - ssd.md
      - pycaffe.md
      - opencv.md
      - command-line.md
  - Converting:
      - conversion.md
      - exports.md
      - to-caffe.md
  - Reference:
      - layers.md
      - forks.md
      - files.md
      - limits.md
      - differences.md
      - measurements.md
      - extending.md
      - contributing.md
  - API:
      - api/torchcaffe.md
      - api/converters.md
      - api/data.md
      - api/dnn.md
      - api/formats.md
      - api/solvers.md
