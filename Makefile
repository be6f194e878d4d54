# Each target makes its own virtual environment, and installs again only when its requirements may have changed.
PYTHON ?= python3
# The release that the benchmarks were measured with. The README says how to choose a CPU or CUDA build.
TORCH ?= torch==2.13.0
RUN ?= runs/go1-demo-$(shell date +%Y%m%d-%H%M%S)
RUN := $(RUN)
SCORES := runs/scores-$(shell date +%Y%m%d-%H%M%S)
# Installing skips bytecode, as most modules are never imported, so Python must be free to cache the rest.
unexport PYTHONDONTWRITEBYTECODE

EXTRAS_demo = robots,export
EXTRAS_test = classic,robots,warp,driving,mahjong,export,pettingzoo,envpool,ray,sweep,wandb,atari,minari,dev
EXTRAS_bench = classic,robots,warp,driving,mahjong,ray,sweep,atari,bench
EXTRAS_gpu = $(EXTRAS_test),bench
# mjlab needs another MuJoCo than the robots do.
EXTRAS_mjlab = export

# The peers of benchmarks/races.py. Each has its own environment, as RLtools' MKL clashes with PyTorch's.
PEERS ?= .venv-peers
JAX = jax==0.10.2 jaxlib==0.10.2 flax==0.12.8 optax==0.2.9
PACKAGES_rltools = "rltools[mkl]==2.2.1" mkl==2026.2.2 mkl-include==2026.2.2 pybind11==3.1.0
PACKAGES_sbx = sbx-rl==0.28.0 stable-baselines3==2.9.2 $(TORCH) $(JAX)
PACKAGES_rejax = rejax==0.1.3 gymnax==0.0.9 distrax==0.1.9 $(JAX)

.PHONY: demo test types pytest bench peers races test-gpu bench-gpu test-mjlab test-release docs manual

demo: .venv-demo/installed
	.venv-demo/bin/hotlap train go1-walk "out=$(RUN)"
	.venv-demo/bin/hotlap eval "$(RUN)"
	.venv-demo/bin/hotlap export "$(RUN)"
	@echo 'To watch it: .venv-demo/bin/hotlap play "$(RUN)"   (add --video go1.mp4 for a file)'

test: .venv-test/installed
	.venv-test/bin/ruff check .
	.venv-test/bin/ruff format --check .
	.venv-test/bin/lint-imports
	$(MAKE) --no-print-directory --jobs 2 pytest manual types

types: .venv-test/installed
	.venv-test/bin/mypy

pytest: .venv-test/installed
	OMP_NUM_THREADS=1 .venv-test/bin/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder $(TESTS)

test-release:
	$(PYTHON) tests/check_release.py $(TORCH)

docs: .venv-test/installed
	.venv-test/bin/python docs/write_reference.py

# Not with --quiet, which would hide the warnings from strict mode too.
manual: .venv-test/installed
	.venv-test/bin/mkdocs build --strict

test-gpu: .venv-test/installed
	.venv-test/bin/python -c 'import torch; torch.zeros(1, device="cuda")'
	.venv-test/bin/pytest --all -m gpu

bench-gpu: .venv-gpu/installed
	.venv-gpu/bin/python benchmarks/gpu.py

test-mjlab: .venv-mjlab/installed
	.venv-mjlab/bin/python -m pip install --no-compile mjlab==1.6.1
	.venv-mjlab/bin/python examples/mjlab_task.py

peers: $(PEERS)/rltools/installed $(PEERS)/sbx/installed $(PEERS)/rejax/installed

races: .venv-bench/installed peers
	.venv-bench/bin/python benchmarks/races.py --peers $(PEERS)

bench: .venv-bench/installed peers
	.venv-bench/bin/python benchmarks/shapes.py
	.venv-bench/bin/python benchmarks/races.py --peers $(PEERS)
	.venv-bench/bin/python benchmarks/cold_start.py
	.venv-bench/bin/python benchmarks/limits.py
	.venv-bench/bin/python benchmarks/overheads.py
	.venv-bench/bin/python benchmarks/cartpole.py
	.venv-bench/bin/python benchmarks/scores.py --out $(SCORES)
	.venv-bench/bin/python benchmarks/scores.py --out $(SCORES) --peer --race cartpole-ppo lunarlander-ppo cartpole-dqn pendulum-sac
	.venv-bench/bin/python benchmarks/experiments.py seeds
	.venv-bench/bin/python benchmarks/experiments.py sweep
	.venv-bench/bin/python benchmarks/logs.py
	.venv-bench/bin/python benchmarks/goals.py
	.venv-bench/bin/python benchmarks/atari.py speed
	.venv-bench/bin/python benchmarks/atari.py learn
	.venv-bench/bin/python benchmarks/exploration.py
	.venv-bench/bin/python benchmarks/walking.py
	.venv-bench/bin/python benchmarks/defaults.py
	.venv-bench/bin/python benchmarks/networks.py
	.venv-bench/bin/python benchmarks/learning.py
	.venv-bench/bin/python benchmarks/off_policy.py
	.venv-bench/bin/python benchmarks/workers.py
	.venv-bench/bin/python benchmarks/replay.py
	.venv-bench/bin/python benchmarks/filtering.py
	.venv-bench/bin/python benchmarks/driving.py
	.venv-bench/bin/python benchmarks/mahjong_speed.py
	.venv-bench/bin/python benchmarks/mahjong_logs.py
	.venv-bench/bin/python benchmarks/mahjong.py
	.venv-bench/bin/hotlap train mahjong-league out=$(SCORES)-league
	.venv-bench/bin/python benchmarks/mahjong_league.py $(SCORES)-league
	.venv-bench/bin/python benchmarks/learners.py
	.venv-bench/bin/python benchmarks/crashes.py
	tests/loopback-only .venv-bench/bin/python benchmarks/cluster.py
	tests/loopback-only .venv-bench/bin/python benchmarks/kills.py

$(PEERS)/%/installed: Makefile
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install gymnasium==1.4.0 numpy==2.4.6 $(PACKAGES_$*)
	touch $@

# uv installs the tests' many packages several times faster than pip, and keeps the PyTorch that pip chose.
# It ignores pip's settings, so pip takes over where only those lead to an index.
.venv-test/installed: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --no-compile $(TORCH)
	$(@D)/bin/python -m pip install --no-compile uv
	$(@D)/bin/uv pip install --python $(@D) --editable ".[$(EXTRAS_test)]" || \
		$(@D)/bin/python -m pip install --no-compile --editable ".[$(EXTRAS_test)]"
	touch $@

.venv-%/installed: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --no-compile $(TORCH)
	$(@D)/bin/python -m pip install --no-compile --editable ".[$(EXTRAS_$*)]"
	touch $@
