# `make env` creates .conda/ from this file. DEVICE=cuda then replaces pytorch and torchvision with their CUDA wheels.
# A test checks that the minimum versions equal those of setup.py.
name: align-det
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.12
  - detectron2=0.6=cpu*
  - py-opencv >=4.13 headless*  # align_det needs 4.10; the tests also run exported files in OpenCV
  - av>=14
  - filelock>=3.13
  - httpx>=0.27
  - imagesize>=2
  - jinja2>=3.1
  - matplotlib-base>=3.9
  - numpy>=2
  - omegaconf>=2.3
  - onnx>=1.18
  - onnxruntime>=1.22
  - onnxscript>=0.5.6
  - pillow>=11
  - pycocotools>=2.0.8
  - pytorch>=2.9
  - pyyaml>=6
  - safetensors>=0.4.3
  - scikit-learn
  - scipy>=1.13
  - tensorboard>=2.18
  - timm>=1.0.20
  - torchvision>=0.24
  - tqdm>=4.66
  - pip
  - setuptools
  # Development
  - mypy=1.20
  - psutil
  - pytest
  - pytest-xdist
  - ruff=0.16
  - types-pyyaml
