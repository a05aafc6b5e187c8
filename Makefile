# SPDX-License-Identifier: MIT
# The work is done in scripts/, which rebuild only what has changed.

.NOTPARALLEL:
export XEN_SRC LINUX_SRC JOBS SEED SEED_FILE KERNEL_CONFIG ALLOW_STALE
export PYTHONDONTWRITEBYTECODE := 1

PYTHON := /usr/bin/python3
# Each test module keeps one emulator busy. The duration of every test goes into build/test-results/.
PYTEST = $(PYTHON) -m pytest -n $(or $(JOBS),auto) --maxprocesses 8 --dist loadfile \
	--junitxml build/test-results/$@.xml
NATIVE := not qemu and not xen
# pytest exits with status 5 if TESTS= selects no test of a tier, which is not a failure here.
OR_NOTHING = || [ $$? = 5 -a -n "$(TESTS)" ]

.PHONY: all xen linux lab bochs device-model tools packages probes qemu-inputs xen-inputs guest-kernel install-guest
.PHONY: current-sources debs demo test test-native test-qemu test-xen test-long bench fuzz lint update new-seed clean

all: xen linux lab device-model tools bochs

packages:
	@scripts/install-packages build lab

xen linux lab bochs device-model tools: packages
	@scripts/build-$@

# Bochs comes last, because its build boots Xen and the guest kernel once to record a profile.
bochs: xen linux lab device-model tools

# These targets need the default kernel, even if the operator's builds remember another configuration.
probes qemu-inputs xen-inputs demo test test-qemu test-xen test-long bench: export FOR_LAB := 1

probes: all
	@scripts/build-probes dom0

qemu-inputs: linux lab tools
	@scripts/install-packages native test
	@scripts/build-probes
	@scripts/build-programs
	@scripts/build-selftests
	@scripts/fetch-promtool
	@scripts/stamp write qemu

xen-inputs: qemu-inputs probes
	@scripts/build-xen debug
	@scripts/stamp write xen

# The kernel for real guests: the operator's own configuration if there is one, or else the full kernel.
guest-kernel: lab
	@scripts/build-guest-kernel

install-guest:
	@scripts/install-guest "$$DESTDIR"

current-sources: packages
	@scripts/check-sources

debs: current-sources xen guest-kernel tools
	@scripts/build-debs

demo:
	@echo "From nothing on 2 cores: apt 2 min, Xen 4, the guest kernel 15 to 25, the emulator 4, the demo 3."
	@echo "Later runs take only the last step."
	@$(MAKE) --no-print-directory probes
	@PYTHONPATH=tests:lab:dom0-tools $(PYTHON) tests/demo.py

test-native:
	@scripts/install-packages native
	$(PYTEST) -m "$(NATIVE)" $(TESTS) $(OR_NOTHING)

test-qemu: qemu-inputs
	$(PYTEST) -m "qemu and not xen" $(TESTS)

test-xen: xen-inputs
	$(PYTEST) -m xen $(TESTS)

# The native tests come before any build, so that a fresh clone shows that they need none.
test: test-native xen-inputs
	$(PYTEST) -m "qemu or xen" $(TESTS) $(OR_NOTHING)

test-long: xen-inputs
	$(PYTEST) --long $(TESTS)

bench: xen-inputs
	@scripts/install-packages bench
	@PYTHONPATH=tests:lab:dom0-tools $(PYTHON) -m bench $(BENCH)

FUZZ_SECONDS := 1800
fuzz:
	@scripts/install-packages native
	@scripts/fuzz $(FUZZ_SECONDS)

lint:
	@scripts/install-packages build lint
	@scripts/lint

# Has the next build fetch the newest point releases.
update:
	rm -rf "$${XDG_CACHE_HOME:-$$HOME/.cache}/xenveil/fetched" "$${XDG_CACHE_HOME:-$$HOME/.cache}/xenveil/apt"

new-seed:
	@scripts/new-seed

clean:
	find build -mindepth 1 -maxdepth 1 ! -name edit -exec rm -rf {} +
