# The peer's environment, on the same PyTorch build as ours. `make bench` creates it.
channels:
  - conda-forge
  - nodefaults
dependencies:
  - python=3.11
  - mmdet=3.3.0
  - mmcv=2.2.0=cpu_py311hc323eb6_10
  - pytorch=2.10=cpu_mkl*
  - scikit-learn
