# ONNX Runtime has no build for a later Python than .python-version names.
PYTHON ?= $(or $(shell command -v python$(file <.python-version)),python3)
# ROS runs on the system's Python, so the nodes are tested on that.
ROS_PYTHON ?= /usr/bin/python3
OUT ?= out/demo
# A folder of labelled data (docs/evaluation.md). The accuracy floors and the benchmarks need it.
DATA ?= $(wildcard ../shared/data)
PRESET ?= default

BIN := .venv/bin
# numba checks no bounds by itself, so the tests compile the kernels with checks.
PYTEST := NUMBA_BOUNDSCHECK=1 NUMBA_CACHE_DIR=$(CURDIR)/.venv/checked-kernels OMP_NUM_THREADS=1 $(BIN)/python -m pytest -q -rs
DISTRO := kilted
ROS_FOLDER := .ros
ROS := KOD_ROS=$(ROS_FOLDER) tools/with-ros
SCENE := out/workshop.mp4
VISITS := out/visits
STORE := $(VISITS)/objects.store
PACKAGE := CMakeLists.txt package.xml kod_proposals config launch msg srv scripts
KERNELS := $(shell grep -rl --include='*.py' kernel kod_proposals) kod_proposals/masks.py

.PHONY: setup demo ros-demo test lint test-plain test-training test-accuracy test-ros test-jazzy ros system benchmark

setup: .venv/installed .venv/kernels

ifdef INPUT
demo: setup
	$(BIN)/kod run "$(INPUT)" -o "$(OUT)" --preset "$(PRESET)"
else
# Two visits, with a store of their own that starts empty. The plain scene is for the examples in docs/python.md.
demo: setup $(VISITS)/day1 $(VISITS)/day2 $(SCENE)
	rm -f $(STORE)
	$(BIN)/kod run $(VISITS)/day1 -o $(VISITS)/first-result --preset "$(PRESET)" --store $(STORE)
	$(BIN)/kod run $(VISITS)/day2 -o "$(OUT)" --preset "$(PRESET)" --store $(STORE)
	@echo "To name and mend them: $(BIN)/kod review $(STORE)"
endif

ros-demo: ros $(if $(INPUT),,$(SCENE))
	$(ROS) $(ROS_FOLDER)/install/lib/kod_proposals/replay "$(or $(INPUT),$(SCENE))" -o "$(OUT)" --preset "$(PRESET)"

# The longest jobs start first. The nodes are tested in real time, so nothing runs beside them.
test: system
	$(MAKE) --jobs 2 --output-sync ros test-plain test-accuracy test-training lint
	$(MAKE) test-ros

lint: .venv/test-tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

test-plain: .venv/test-tools .venv/kernels
	$(PYTEST) test/unit test/integration

test-training: .venv/test-tools .venv/kernels
	$(PYTEST) test/training

test-accuracy: .venv/test-tools .venv/kernels
	KOD_DATA="$(DATA)" $(PYTEST) test/accuracy

test-ros: ros
	ROS_PYTHON_CHECK_FIELDS=1 $(ROS) python -m pytest -q -rs test/ros

test-jazzy:
	$(MAKE) test-ros DISTRO=jazzy ROS_FOLDER=.ros-jazzy

benchmark: setup ros .venv-peers/installed
	OPENBLAS_NUM_THREADS=1 $(BIN)/python benchmarks/run.py "$(DATA)" $(ONLY) --peers .venv-peers/bin/python

ros: $(ROS_FOLDER)/built

system:
	tools/system-packages cmake:cmake g++:g++ ip:iproute2 chromium:chromium chromedriver:chromium-driver

$(SCENE): | setup
	$(BIN)/kod demo $@

$(VISITS)/day%: | setup
	rm -rf $@-partial && $(BIN)/kod demo $@-partial --day $* && mv $@-partial $@

.venv/installed: setup.cfg setup.py
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --editable '.[demo,openai,review]'
	touch $@

.venv/test-tools: .venv/installed
	$(BIN)/pip install --quiet --editable '.[test]' torch timm onnx
	touch $@

# numba notices a change in a kernel's own file, but not in the kernels that it calls.
.venv/kernels: $(KERNELS) | .venv/installed
	find kod_proposals -name '*.nb[ic]' -delete && rm -rf .venv/checked-kernels
	touch $@

# The peers need OpenCV's contrib build, which cannot share an environment with the plain one.
.venv-peers/installed:
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/pip install --quiet opencv-contrib-python-headless
	.venv-peers/bin/pip install --quiet --no-deps deface
	touch $@

$(ROS_FOLDER)/installed: tools/setup-ros tools/ros-$(DISTRO).txt
	tools/system-packages cmake:cmake g++:g++
	PYTHON=$(ROS_PYTHON) tools/setup-ros $(DISTRO) $(ROS_FOLDER)
	touch $@

$(ROS_FOLDER)/requirements.txt: $(ROS_FOLDER)/installed setup.cfg tools/ros-requirements.txt tools/robot_requirements.py
	$(PYTHON) tools/robot_requirements.py > $@.new
	$(ROS_FOLDER)/venv/bin/pip install --quiet -r $@.new -r tools/ros-requirements.txt
	mv $@.new $@

# CMake refuses a NumPy that lies inside the source folder, so a copy of the sources is built.
$(ROS_FOLDER)/built: $(ROS_FOLDER)/requirements.txt $(shell find $(PACKAGE) -type f -not -path '*/__pycache__/*')
	rm -rf $(@D)/source && mkdir $(@D)/source && cp -a $(PACKAGE) $(@D)/source
	$(if $(filter $(KERNELS),$?),rm -rf $(@D)/kernels)
	MAKEFLAGS=-j2 $(ROS) colcon --log-base $(@D)/log build --merge-install --event-handlers console_direct- --paths $(@D)/source \
	    --build-base $(@D)/build --install-base $(@D)/install
	$(ROS) kod run docs/result.jpg -o $(@D)/warm-up >/dev/null
	touch $@
