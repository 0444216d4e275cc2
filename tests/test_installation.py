"""The Makefile's choice of build, the declared requirements, and the package as pip installs it."""

import os
import re
import shutil
import subprocess
import sys

import pytest
import yaml

import align_det
from tests.helpers import ROOT
from tests.training.runs import build_train_args, load_run_checkpoint

OWN_CONFIG = """
import align_det

assert "site" in align_det.__file__
cfg = align_det.get_config("demo")
model, dataloader, train = cfg.model, cfg.dataloader, cfg.train
optimizer, lr_multiplier = cfg.optimizer, cfg.lr_multiplier
model.head.num_convs = 2
"""
CONDA_TO_PYPI_NAMES = {"pytorch": "torch", "matplotlib-base": "matplotlib"}


@pytest.fixture
def run_make(tmp_path):
    """Run the Makefile with mocks of create_env.sh, nvidia-smi and Python, and return the lines that they print."""
    shutil.copy(ROOT / "Makefile", tmp_path)
    for name, script in {
        "environment.yml": "",
        "setup.py": "",
        "scripts/create_env.sh": 'mkdir -p .conda; echo "install $DEVICE"',
        "bin/nvidia-smi": '[ "$HAS_GPU" = True ]',
        ".conda/bin/python": 'echo python "$@"',
    }.items():
        file = tmp_path / name
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(f"#!/bin/sh\n{script}\n")
        file.chmod(0o755)

    def run(*arguments, has_gpu=False):
        # An enclosing `make test DEVICE=...` exports its variables, so only PATH is inherited.
        environment = {"PATH": f"{tmp_path / 'bin'}:{os.environ['PATH']}", "HAS_GPU": str(has_gpu)}
        command = ["make", "--silent", *arguments]
        result = subprocess.run(command, cwd=tmp_path, env=environment, check=True, capture_output=True, text=True)
        return result.stdout.splitlines()

    return run


@pytest.mark.parametrize(("has_gpu", "expected"), [(True, "cuda"), (False, "cpu")])
def test_make_env_without_device_detects_build(run_make, has_gpu, expected):
    assert run_make("env", has_gpu=has_gpu) == [f"install {expected}"]


@pytest.mark.parametrize(("device", "has_gpu"), [("cuda", False), ("cpu", True)])
def test_make_env_without_device_keeps_installed_build(run_make, device, has_gpu):
    assert run_make("env", f"DEVICE={device}", has_gpu=has_gpu) == [f"install {device}"]
    assert run_make("env", has_gpu=has_gpu) == []


def test_make_env_with_other_device_switches_build(run_make):
    for device in ("cpu", "cuda", "cpu"):
        assert run_make("env", f"DEVICE={device}") == [f"install {device}"]


def test_make_env_after_requirements_change_updates_installed_build(run_make):
    run_make("env", "DEVICE=cuda")
    assert run_make("env", "--what-if=environment.yml") == ["install cuda"]


def test_make_env_with_unknown_device_fails(run_make):
    with pytest.raises(subprocess.CalledProcessError) as error:
        run_make("env", "DEVICE=gpu")
    assert "DEVICE must be cpu or cuda, got 'gpu'" in error.value.stderr


def test_make_check_gpu_on_cpu_keeps_cuda_build(run_make):
    run_make("env", "DEVICE=cuda")
    assert run_make("check-gpu", "DEVICE=cpu") == ["python -m benchmarks.check_gpu --device cpu"]


def test_make_check_gpu_with_python_installs_nothing(run_make):
    output = run_make("check-gpu", "PYTHON=.conda/bin/python", "CHECKS=golden|resume")
    assert output == ["python -m benchmarks.check_gpu --only golden|resume"]


def test_setup_minimum_versions_match_environment_file():
    pypi_minimums = dict(re.findall(r'"([\w-]+)>=([\d.]+)"', (ROOT / "setup.py").read_text()))
    del pypi_minimums["mlflow"], pypi_minimums["faster-coco-eval"]  # not installed with conda
    specs = yaml.safe_load((ROOT / "environment.yml").read_text())["dependencies"]
    conda_minimums = dict(spec.split(">=") for spec in specs if ">=" in spec and "opencv" not in spec)
    assert {CONDA_TO_PYPI_NAMES.get(name, name): version for name, version in conda_minimums.items()} == pypi_minimums


def test_import_without_detectron2_names_documented_pip_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "detectron2", None)
    with pytest.raises(ModuleNotFoundError) as error:
        align_det.__getattr__("train")
    (pip_command,) = re.findall(r"pip install .*", str(error.value))
    assert pip_command in (ROOT / "docs/installation.md").read_text()


@pytest.mark.slow
@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_installed_package_trains_predicts_and_exports(origin, digits, tmp_path):
    def run(*command, cwd=tmp_path):
        subprocess.run(command, check=True, cwd=cwd, env=os.environ | {"PYTHONPATH": str(tmp_path / "site")})

    def list_ignored(directory, names):
        patterns = [".*", "output", "runs", "datasets", "tests"] if directory == str(ROOT) else []
        return shutil.ignore_patterns("__pycache__", *patterns)(directory, names)

    source = shutil.copytree(str(ROOT), tmp_path / "source", ignore=list_ignored)
    pip, offline = (sys.executable, "-m", "pip", "--quiet"), ("--no-deps", "--no-build-isolation")
    if origin == "git":
        for git_args in ["init -q", "add .", "-c user.name=test -c user.email=test@example.invalid commit -qm all"]:
            run("git", *git_args.split(), cwd=source)
        requirement = f"git+file://{source}"
    else:
        run(*pip, "wheel", *offline, source)
        (requirement,) = tmp_path.glob("*.whl")
    run(*pip, "install", *offline, "--target", "site", requirement)
    shutil.rmtree(source)

    (tmp_path / "mine.py").write_text(OWN_CONFIG)
    program, config = (sys.executable, "site/bin/align-det"), "mine.py" if origin == "git" else "demo"
    run(*program, "train", *build_train_args(digits, "run"), "--config-file", config)
    assert load_run_checkpoint(tmp_path / "run")["config"]["model"]["head"]["num_convs"] == (
        2 if origin == "git" else 1
    )
    run(*program, "predict", "run", digits / "val", "--output", "predictions")
    run(*program, "export", "run", "--output", "model.onnx")
    assert len(list(tmp_path.glob("predictions/*.jpg"))) == 5
    assert (tmp_path / "model.onnx").is_file()
