# Each target does all its own set-up, in .venv.
UV := $(or $(shell command -v uv),.tools/bin/uv)
BIN := .venv/bin
KILLS ?= 200

.PHONY: install demo test lint kills soak benchmark constraints

install: .venv/installed

demo: install
	$(BIN)/spikeline simulate scene --length 641 --out demo/scene.dat --overwrite
	rm -rf demo/scene.zarr
	$(BIN)/spikeline run full demo/scene.dat --out demo/scene.zarr --save spikes,image,flow,saliency --executor ray
	$(BIN)/spikeline export demo/scene.zarr spikes,image,flow,saliency --to demo/scene.mp4 --fps 12 --overwrite

test: install
	$(BIN)/pytest -q --numprocesses auto --maxprocesses 4 --dist loadgroup

lint: install
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

kills: install
	KILLS=$(KILLS) $(BIN)/pytest -q --numprocesses 2 --dist loadgroup -k "after_kills or after_process_kill" \
		tests/pipeline/executors/test_cluster.py tests/pipeline/test_kills.py

soak: kills
	MODEL_EXAMPLES=1000 $(BIN)/pytest -q tests/storage/store/test_store_model.py
	FUZZ_SECONDS=600 $(BIN)/pytest -q tests/storage/readers/test_fuzzing.py

benchmark: install .peer/installed
	$(BIN)/python benchmarks/speed.py --peer .peer/bin/python $(ARGS)

constraints: | $(UV)
	$(UV) pip compile --quiet --upgrade --universal --no-header --no-annotate --extra s3 --extra saliency --group dev \
		pyproject.toml --output-file constraints.txt

# Without bytecode, every Ray actor would start several times more slowly.
.venv/installed: pyproject.toml constraints.txt .python-version | $(UV)
	$(UV) venv --quiet --allow-existing --python $$(cat .python-version) .venv
	$(UV) pip install --quiet --compile-bytecode --python $(BIN)/python --constraints constraints.txt \
		--editable '.[s3,saliency]' --group dev
	touch $@

.peer/installed: benchmarks/peer-requirements.txt | $(UV)
	$(UV) venv --quiet --allow-existing --python $$(cat .python-version) .peer
	$(UV) pip install --quiet --python .peer/bin/python --requirements $<
	$(UV) pip install --quiet --python .peer/bin/python --no-deps spikezoo==0.2.3.7
	touch $@

.tools/bin/uv:
	python3 -m pip install --quiet --upgrade --target .tools uv || (python3 -m venv .tools && .tools/bin/pip install --quiet uv)
