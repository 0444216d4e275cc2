import re
from pathlib import Path

from setuptools import find_namespace_packages, find_packages, setup

(version,) = re.findall(r'^__version__ = "(.+?)"', Path("align_det/__init__.py").read_text(encoding="utf-8"), re.M)

# configs/ stays at the top of the repository, and ships inside the package.
configs = ["align_det.configs", *(f"align_det.configs.{name}" for name in find_namespace_packages("configs"))]

setup(
    name="align_det",
    version=version,
    description="Detectors that align confidence with localisation, as interchangeable parts for Detectron2",
    long_description=Path("README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    license="Apache-2.0",
    python_requires=">=3.11",
    packages=find_packages(include=["align_det*"]) + [name for name in configs if "__pycache__" not in name],
    package_data={"align_det.reports": ["templates/*.html"]},
    package_dir={"align_det": "align_det", "align_det.configs": "configs"},
    # Detectron2 is absent on purpose: it is not on PyPI, and its metadata pins an ancient `black`.
    # So is OpenCV, whose several distributions overwrite each other. environment.yml has the same minimum versions.
    install_requires=[
        "av>=14",
        "faster-coco-eval>=1.8",
        "filelock>=3.13",
        "httpx>=0.27",
        "imagesize>=2",
        "jinja2>=3.1",
        "matplotlib>=3.9",
        "numpy>=2",
        "omegaconf>=2.3",
        "pillow>=11",
        "pycocotools>=2.0.8",
        "pyyaml>=6",
        "safetensors>=0.4.3",
        "scipy>=1.13",
        "tensorboard>=2.18",
        "timm>=1.0.20",  # the first release with DINOv3
        "torch>=2.9",  # for the static-shape export
        "torchvision>=0.24",
        "tqdm>=4.66",
    ],
    extras_require={"export": ["onnx>=1.18", "onnxruntime>=1.22", "onnxscript>=0.5.6"], "mlflow": ["mlflow>=2.17"]},
    entry_points={"console_scripts": ["align-det = align_det.cli:main"]},
)
