PYTHON ?= python3
BIN := .venv/bin
DEVICE ?= cuda
# The workers fill the cores, and idle threads would spin beside them.
PYTEST := OMP_NUM_THREADS=1 $(BIN)/pytest -q
OLDEST_TESTS ?= tests/deploy tests/cli tests/engines/test_on_ray.py tests/server/test_transport.py

.PHONY: run test test-slow test-oldest test-gpu test-arm lint

run: .venv/ready
	$(BIN)/nucfl run

test: .venv/ready
	$(PYTEST) -n 2 --dist loadfile -m "not slow"

# Many of these spend their time waiting for other processes, so three share two cores.
test-slow: .venv/ready
	$(PYTEST) -n 3 --dist worksteal -m slow

# The engines and the federation again, on the oldest Flower and libraries that nucfl allows.
# Plugins are named, because the newest libraries behind the oldest ones declare some that these
# lack.
test-oldest: .venv/oldest
	PYTHONPATH=$(CURDIR)/.venv/oldest $(PYTEST) --disable-plugin-autoload -p xdist \
		-n 3 --dist worksteal -m "oldest or not slow" $(OLDEST_TESTS)

test-gpu: .venv/ready
	NUCFL_TEST_DEVICE=$(DEVICE) $(BIN)/pytest -q -s tests/gpu

# An emulated ARM site beside x86 ones.
test-arm: .venv/ready .venv/arm/python
	NUCFL_ARM_PYTHON=$(CURDIR)/.venv/arm/python $(BIN)/pytest -q -s tests/deploy/test_deployed_arm.py

.venv/arm/python: pyproject.toml
	tests/deploy/make-arm-python .venv/arm

lint: .venv/ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/ready: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet $(PIP_FLAGS) --editable '.[simulation,export,privacy,models,dicom,tracking,dev]'
	touch $@

# A folder to put in front of the environment, which saves a second PyTorch.
.venv/oldest: .venv/ready
	rm -rf $@ $@.partial
	$(BIN)/python .ci/oldest.py > $@.txt
	$(BIN)/pip install --quiet --no-compile --no-warn-conflicts --target $@.partial -r $@.txt
	mv $@.partial $@
