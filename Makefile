PYTHON ?= python3
BIN := .venv/bin
LABS ?= $(CURDIR)/.labs
# The tests start many processes, which may be unable to keep bytecode themselves.
COMPILE := $(BIN)/python -m compileall -q accel tests
OPENSTACK_LAB := tools/openstack-lab/openstack-lab
export ACCEL_TEST_PROMETHEUS ?= $(LABS)/prometheus/usr/bin
export ACCEL_TEST_MEMCACHED ?= $(LABS)/memcached/usr/bin/memcached
export ACCEL_TEST_RABBITMQ ?= $(LABS)/rabbitmq
PYTEST := $(BIN)/python -m pytest
# SHORT=1 selects the short form of each suite that needs a server or a lab.
FORM := $(if $(SHORT),-m short)

.PHONY: demo test lint test-deps test-services test-kernel test-openstack test-kube test-install \
    test-lowest test-released test-chaos test-simulation simulate test-fuzz test-samples \
    test-databases test-kube-nova test-browser test-systemd bench samples protos constraints \
    replay replay-trace replay-supply

demo: .venv/.run
	$(BIN)/accel demo

test: .venv/.test
	$(COMPILE)
	$(PYTEST) -n 2 --dist loadfile

test-simulation: .venv/.test
	$(PYTEST) --timeout 900 tests/simulation

SEEDS ?= 10000
FIRST ?= 0
simulate: .venv/.test
	$(BIN)/python -m tests.simulation --first $(FIRST) --seeds $(SEEDS) $(if $(TRACE),--trace) \
	    $(if $(JOBS),--jobs $(JOBS)) $(if $(STEPS),--steps $(STEPS)) $(if $(WITHOUT),--without $(WITHOUT))

# PARTS may name some of: start cycles lookup choosing fleet usage.
bench: .venv/.test $(LABS)/bench/installed
	$(BIN)/python -m benchmarks $(LABS)/bench $(PARTS:%=--part %)

$(LABS)/bench/installed: benchmarks/requirements-cyborg.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install -q -c tools/openstack-lab/constraints.txt -r $<
	touch $@

lint: .venv/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo
	$(BIN)/reno lint

# Installs Debian packages and starts servers, so it needs root or sudo.
test-deps: .venv/.test
	tools/test-deps $(LABS)

test-databases: .venv/.test
	$(PYTEST) $(FORM) -n 2 --database mariadb tests/functional/ledger
	$(PYTEST) $(FORM) -n 2 --database postgresql tests/functional/ledger

test-services: .venv/.test
	$(PYTEST) $(FORM) tests/services

# The oldest libraries that setup.cfg allows. The short form has the tests that lean most on them.
LOWEST := $(LABS)/lowest
LOWEST_SHORT := $(patsubst %,tests/services/test_%.py,brokers tls token_cache units) \
    tests/functional/kube/test_node.py \
    $(patsubst %,tests/functional/ledger/%.py,allocation/test_bindings api/test_policy test_schema)
# The sample file and the public record have options that only newer libraries know.
LOWEST_PYTEST := $(LOWEST)/bin/python -m pytest -k 'not (generated_samples or of_the_sample or (its_record and options))'
test-lowest: $(LOWEST)/installed
	$(LOWEST_PYTEST) -n 2 --dist loadfile $(if $(SHORT),$(LOWEST_SHORT))
	$(if $(SHORT),,$(LOWEST_PYTEST) tests/services)

# Old libraries bring eventlet, whose later versions print a warning when they are imported.
$(LOWEST)/installed: .venv/.test
	$(BIN)/uv venv -q --clear --python $(BIN)/python $(LOWEST)
	$(BIN)/uv pip install -q --python $(LOWEST) --resolution lowest-direct \
	    -e '.[kube,mysql,nvidia,postgresql,qemu]' eventlet==0.40.2
	$(BIN)/uv pip freeze -q --python $(LOWEST) --exclude-editable >$(LOWEST)/pins.txt
	$(BIN)/uv pip install -q --python $(LOWEST) --compile-bytecode -c $(LOWEST)/pins.txt \
	    -r setup.cfg --extra test
	touch $@

test-released: .venv/.test
	ACCEL_TEST_RELEASED=$(LABS)/released $(PYTEST) --timeout 900 tests/released

test-browser: .venv/.test
	$(PYTEST) tests/browser

# REQUESTS=10000 selects the long form, and SEED other input.
REQUESTS ?= 900
SEED ?= 1
test-fuzz: .venv/.test
	ACCEL_FUZZ_REQUESTS=$(REQUESTS) ACCEL_FUZZ_SEED=$(SEED) $(PYTEST) tests/fuzz

# CHAOS_SECONDS=600 selects the long form.
test-chaos: .venv/.test
	$(COMPILE)
	$(PYTEST) $(FORM) -s tests/chaos

# Each part has a boot of its own, and so its cards as new. An emulated guest uses one core.
KERNEL.drivers := examples/driver tests/kernel --ignore tests/kernel/virt \
    --ignore tests/kernel/test_unprivileged.py --ignore tests/kernel/pools
KERNEL.guests := tests/kernel/virt
KERNEL.unprivileged := tests/kernel/test_unprivileged.py
KERNEL.containers := tests/kernel/pools
kernel-guests: export KERNEL_LAB_THREADS := 1
kernel-containers: export KERNEL_LAB_THREADS := 2

test-kernel: .venv/.test
	$(COMPILE)
	$(MAKE) -j 2 --output-sync=target kernel-drivers kernel-guests \
	    $(if $(SHORT),,kernel-containers kernel-unprivileged)

kernel-%:
	KERNEL_LAB_OUT=$(CURDIR)/build/kernel/$* KERNEL_LAB_TIMEOUT=5400 tools/kernel-lab/kernel-lab run \
	    $(LABS)/kernel $(BIN)/python -m pytest -v -p no:cacheprovider -p no:xdist \
	    -p no:hypothesispytest --timeout 900 $(FORM) $(KERNEL.$*)

# The guest boots systemd, and uses one core. The tests run outside it, so that it can reboot.
test-systemd: .venv/.test
	ACCEL_TEST_KERNEL_LAB=$(LABS)/kernel $(PYTEST) $(FORM) -v tests/systemd

test-openstack: .venv/.test
	$(OPENSTACK_LAB) down $(LABS)/openstack
	$(OPENSTACK_LAB) up $(LABS)/openstack && \
	    ACCEL_TEST_OPENSTACK_LAB=$(LABS)/openstack \
	    $(PYTEST) $(FORM) --timeout 900 tests/openstack; \
	    status=$$?; $(OPENSTACK_LAB) down $(LABS)/openstack; exit $$status

test-kube: .venv/.test
	$(COMPILE)
	KUBE_LAB_OUT=$(CURDIR)/build/kube tools/kube-lab/kube-lab run $(LABS)/kube \
	    $(PYTEST) -v -p no:cacheprovider -p no:hypothesispytest --timeout 900 \
	    $(FORM) tests/kube

# Real Nova and a real kubelet on one accel. It has no short form.
test-kube-nova: .venv/.test
	$(COMPILE)
	KUBE_LAB_OUT=$(CURDIR)/build/kube-nova tools/kube-lab/kube-lab run $(LABS)/kube \
	    $(PYTEST) -v -p no:cacheprovider -p no:hypothesispytest --timeout 1500 tests/kube_nova

replay: replay-trace replay-supply

# Needs ACCEL_SAMPLES, for Alibaba's trace.
replay-trace: .venv/.test
	$(BIN)/python -m benchmarks.trace_replay
	$(BIN)/python -m benchmarks.trace_replay.queueing

# Starts a Placement of its own. SEED selects other requests.
replay-supply: .venv/.test
	$(OPENSTACK_LAB) install $(LABS)/openstack
	$(BIN)/python -m benchmarks.nova_replay $(LABS)/openstack --seed $(SEED)

# Needs ACCEL_SAMPLES, a folder of public captures and bitstreams.
test-samples: .venv/.test
	$(PYTEST) tests/samples

test-install: .venv/.test
	$(PYTEST) $(FORM) tests/install

samples: .venv/.run
	$(BIN)/oslo-config-generator --config-file tools/config-generator.conf
	$(BIN)/oslopolicy-sample-generator --config-file tools/policy-generator.conf

# Stubs refuse a protobuf older than their protoc, so this one is setup.cfg's floor, 6.31.0.
protos:
	$(PYTHON) -m venv $(LABS)/protoc
	$(LABS)/protoc/bin/pip install -q grpcio-tools==1.73.0
	$(LABS)/protoc/bin/python -m grpc_tools.protoc -I. --python_out=. --pyi_out=. \
	    accel/kube/kubelet/proto/*.proto

# Pins the newest versions that work together.
constraints:
	$(PYTHON) -m venv --clear $(LABS)/pins
	$(LABS)/pins/bin/pip install -q '.[kube,mysql,postgresql,test,lint]'
	$(LABS)/pins/bin/pip freeze --exclude accel >constraints.txt

EXTRAS.test := [kube,mysql,postgresql,test]
EXTRAS.lint := [kube,mysql,postgresql,test,lint]

.venv/.%: setup.cfg constraints.txt
	test -d .venv || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install -q -c constraints.txt -e '.$(EXTRAS.$*)'
	touch $@
