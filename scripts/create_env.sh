#!/usr/bin/env bash
# Create or update .conda/ from environment.yml, and install align_det into it. DEVICE=cuda selects PyTorch's CUDA build.
# With the arguments FILE and PREFIX, create that environment instead, and install nothing else.
set -euo pipefail
cd "$(dirname "$0")/.."
environment_file=${1:-environment.yml}
prefix=$(realpath -m "${2:-.conda}")
export MAMBA_ALWAYS_YES=true PIP_ROOT_USER_ACTION=ignore

run_pip() {
  "$prefix/bin/python" -m pip "$@"
}

install_micromamba() {
  echo "Found no micromamba, mamba or conda: installing micromamba into .micromamba/"
  temporary_directory=$(mktemp -d)
  trap 'rm -rf "$temporary_directory"' EXIT
  python3 -m pip install --quiet --target "$temporary_directory" py-rattler
  PYTHONPATH=$temporary_directory python3 scripts/install_micromamba.py "$MAMBA_ROOT_PREFIX"
}

install_conda_packages() {
  echo "Installing the packages of $environment_file into $prefix with $(basename "$conda")"
  local subcommand=(env update)
  if [ ! -d "$prefix/conda-meta" ]; then
    subcommand=(env create --yes)
  elif [ "$(basename "$conda")" = micromamba ]; then
    subcommand=(install --yes)
  fi
  "$conda" "${subcommand[@]}" --quiet --prefix "$prefix" --file "$environment_file"
}

# conda-forge builds Detectron2 for CUDA against few versions of PyTorch, and align_det calls none of its CUDA kernels.
# Its CPU extension links to libtorch's ABI, so the wheels must have the version of the conda packages that they replace.
install_cuda_wheels() {
  local requirements
  requirements=$(run_pip list --format freeze | grep -oE '^(torch|torchvision)==[0-9]+\.[0-9]+\.[0-9]+')
  echo "Installing the CUDA wheels of PyTorch (about 4 GB). 'make env DEVICE=cpu' selects the CPU build."
  "$conda" remove --yes --quiet --force --prefix "$prefix" pytorch libtorch torchvision
  # The wheels would load the system's libstdc++, which can be too old for the conda packages that are imported later.
  # Python runs this line at startup, so the environment's libstdc++ is loaded first, without activation.
  echo "import ctypes, sys; ctypes.CDLL(sys.base_prefix + '/lib/libstdc++.so.6')" \
    >"$("$prefix/bin/python" -c 'import site; print(site.getsitepackages()[0])')/$preload_file"
  run_pip install --quiet --no-warn-conflicts --requirement <(echo "$requirements")
  "$prefix/bin/python" -c 'import torch, detectron2.layers; assert torch.version.cuda, f"{torch.__version__} lacks CUDA"'
}

# conda does not track the wheels, and would write its own PyTorch over their files.
uninstall_cuda_wheels() {
  echo "Uninstalling the CUDA wheels of PyTorch"
  run_pip list --format freeze | sed -nE '/^(torch|torchvision|triton|nvidia-.*|cuda-.*)==/p' |
    xargs --no-run-if-empty "$prefix/bin/python" -m pip uninstall --quiet --yes
  rm -f "$prefix"/lib/python*/site-packages/"$preload_file"
}

conda=$(command -v micromamba || command -v mamba || command -v conda || true)
if [ -z "$conda" ]; then
  export MAMBA_ROOT_PREFIX=$PWD/.micromamba
  conda=$MAMBA_ROOT_PREFIX/bin/micromamba
  [ -x "$conda" ] || install_micromamba
fi

preload_file=preload_libstdcxx.pth
if compgen -G "$prefix/lib/python*/site-packages/$preload_file" >/dev/null; then
  uninstall_cuda_wheels
fi
install_conda_packages
[ $# = 0 ] || exit 0
if [ "${DEVICE:-cpu}" = cuda ]; then
  install_cuda_wheels
fi

# These two packages come from PyPI. OpenVINO is for the tests, and is installed without its telemetry package.
run_pip install --quiet --no-deps 'faster-coco-eval>=1.8,<2' 'openvino>=2026,<2027'
run_pip install --quiet --no-deps --no-build-isolation --editable .
