BIN := .conda/bin
DEMO := output/demo
PEER := output/mmdetection
TRAINED_PEERS := output/peers
# The tests' models are too small to gain from threads, so each core takes whole files of them.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/python -m pytest -n auto --maxprocesses 4 --dist loadfile

ifneq ($(filter-out cpu cuda,$(DEVICE)),)
$(error DEVICE must be cpu or cuda, got '$(DEVICE)')
endif

# The stamp file's suffix records which build of PyTorch .conda/ has. Without DEVICE, that build is kept.
# The CUDA build also runs on a CPU, so DEVICE=cpu replaces it only in `make env`, and not in `make check-gpu`.
STAMP := .conda/.ready-
INSTALLED_BUILD := $(patsubst $(STAMP)%,%,$(wildcard $(STAMP)*))
REQUESTED_BUILD := $(if $(filter env,$(or $(MAKECMDGOALS),env)),$(DEVICE),$(filter cuda,$(DEVICE)))
DETECTED_BUILD = $(shell nvidia-smi -L >/dev/null 2>&1 && echo cuda || echo cpu)
BUILD := $(or $(REQUESTED_BUILD),$(INSTALLED_BUILD),$(DEVICE),$(DETECTED_BUILD))

.PHONY: env demo check-gpu bench lint test test-all

env: $(STAMP)$(BUILD)

$(STAMP)$(BUILD): environment.yml setup.py scripts/create_env.sh
	@rm -f $(filter-out $@,$(wildcard $(STAMP)*))
	DEVICE=$(BUILD) bash scripts/create_env.sh
	@touch $@

demo: env
	rm -rf $(DEMO)
	$(BIN)/python scripts/make_digit_scenes.py $(DEMO)/data
	$(BIN)/python train_net.py --config-file configs/demo.py --data $(DEMO)/data train.output_dir=$(DEMO)/run

# DEVICE=cpu runs the checks on the CPU at a small size, CHECKS=... selects checks, and PYTHON=... replaces .conda/.
check-gpu: $(if $(PYTHON),,env)
	$(or $(PYTHON),$(BIN)/python) -m benchmarks.check_gpu $(if $(filter cpu,$(DEVICE)),--device cpu) $(if $(CHECKS),--only '$(CHECKS)')

# `make bench CASES=TOOD` runs the cases whose titles match.
# `make bench DATA=my_set` compares accuracy instead: each recipe and peer trains on that dataset for the same time.
ifdef DATA
bench: env $(TRAINED_PEERS)/bin/python
	$(BIN)/python -m benchmarks.accuracy '$(DATA)' --peers $(TRAINED_PEERS)/bin/python $(if $(MINUTES),--minutes $(MINUTES))
else
bench: env $(PEER)/bin/python
	$(BIN)/python -m benchmarks.side_by_side $(PEER)/bin/python '$(CASES)'
endif

$(PEER)/bin/python:
	bash scripts/create_env.sh benchmarks/mmdetection.yml $(PEER)

$(TRAINED_PEERS)/bin/python: | env
	$(BIN)/python -m venv --system-site-packages $(TRAINED_PEERS)
	$@ -m pip install --quiet 'rfdetr[train]==1.11.2' ultralytics==8.4.190 || { rm -rf $(TRAINED_PEERS); exit 1; }

lint: env
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

test: lint
	$(PYTEST) -m "not slow"

test-all: lint
	$(PYTEST)
