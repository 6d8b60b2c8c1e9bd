VERSION ?= $(shell git describe --tags --always --dirty 2>/dev/null || echo dev)

# go-nvml wraps deprecated functions too, and the compiler would list them all.
export CGO_CFLAGS ?= -O2 -g -Wno-deprecated-declarations

# No binary should hold the paths of the machine that built it.
export GOFLAGS += -trimpath

# $(call with,GROUPS) puts those tools on PATH for one command, installing them first.
with = tools=$$(scripts/tools $(1)) && PATH="$$tools:$$PATH"

.PHONY: build install dist demo test test-race test-real test-deploy test-engine soak lint apidiff surface bench bench-cluster bench-disks bench-scale bench-start bench-stores gpu-check clean

build: ## Build bin/stoke, and the launcher that it gives to pods
	go build -ldflags "-X main.release=$(VERSION)" -o bin/stoke ./cmd/stoke
	CGO_ENABLED=0 go build -ldflags "-s -w" -o bin/stoke-launcher ./cmd/stoke-launcher

PREFIX ?= /usr/local

install: build ## Put stoke in $(PREFIX)/bin
	install -D -t $(DESTDIR)$(PREFIX)/bin bin/stoke bin/stoke-launcher

dist: ## Archives, a .deb and the Python wheel, with checksums, in dist/
	rm -rf dist
	$(call with,dist) scripts/dist $(VERSION) dist

demo: build ## A cold and a warm start from an embedded S3 store
	bin/stoke demo

# These move gigabytes, which takes minutes under the race detector. `make soak` runs them under it.
BULK = SeesASecondCopy|HintLimits|ManyOpenFiles|UnderACap|BenchMeasuresARunningMount|ShardsThatFit|NeverDeliveredWhole|LargerThanTheCacheIsDelivered|StartTogetherShare|ItsDisk|ThatTheDiskLacks|NeverReachedTheDisk|WritesTrail|KilledInMidLoad|FollowsTheCgroup

# These packages have most of the locks. The race detector would double the time to compile and test the rest.
CORE = cache|prefetch|fusefs|internal/engine/.*|internal/server/.*

# The mount tests run apart from the rest, since a starved daemon looks like a failed one to its peers.
test: ## Unit and mount tests, the core's under the race detector
	go test -race -timeout 10m -parallel 4 $$(go list ./... | grep -E '/stoke/($(CORE))$$')
	go test -timeout 10m -parallel 4 $$(go list ./... | grep -vE '/stoke/($(CORE)|e2e)$$')
	go test -timeout 10m -parallel 4 -skip '$(BULK)' ./e2e
	go test -timeout 10m -parallel 4 -run '$(BULK)' ./e2e

test-race: ## The same tests, nearly all under the race detector, and the daemon too
	go test -race -timeout 15m -parallel 4 $$(go list ./... | grep -v '/e2e$$')
	go test -race -timeout 15m -parallel 4 -skip '$(BULK)' ./e2e

# Each of these builds Stoke again, or boots a machine.
DEPLOY = RealInstalls|RealSystemd|RealNode|RealQuickStartWorks

test-real: ## The same product against real servers, loaders, a scheduler and a browser
	$(call with,s3 stores loaders libraries kube cuda vllm) go test -count 1 -timeout 25m -tags real -run Real -skip '$(DEPLOY)' ./e2e ./gpuload

test-deploy: dist ## The quick start and the packages, the chart on a real kubelet, and the units under systemd
	go mod download # The image is built with no network.
	$(call with,s3 loaders kube node) go test -count 1 -timeout 25m -tags real -run '$(DEPLOY)' ./e2e

test-engine: ## Real vLLM on a CPU: from the mount, from a peer's start cache, and attached
	$(call with,vllm) go test -count 1 -timeout 1h -tags real -run '^TestEngine' ./e2e

soak: ## The seeded tests and every fuzz target, for long
	scripts/soak $(or $(EFFORT),20) $(or $(FUZZTIME),1m)

lint: ## Formatters, linters and type checkers
	test -z "$$(gofmt -l . | tee /dev/stderr)"
	go vet -tags real ./...
	$(call with,lint) golangci-lint run
	$(call with,lint) sh -c 'ruff check . && ruff format --check . && cd python && mypy'

apidiff: ## Compare the exported Go API with each release's
	scripts/apidiff

surface: ## List new commands, flags, routes and other names in releases/unreleased.txt
	go test -count 1 -run TestTheSurfaceIsKept ./cmd/stoke -add-names

bench: build ## Stoke beside its peers; see docs/performance.md
	$(call with,s3) bin/stoke bench compare --html bin/bench.html

bench-cluster: ## The hint service under 5,000 nodes, four nodes that start together, and 100 kills
	go test -run '^$$' -bench . -skip 'Crowded|Disks|RunOverhead|Stores' -benchtime 1x ./e2e

bench-disks: ## A slow cache disk, two disks, two replicas, and 20 GiB under a memory cap. It needs root, and 22 GiB of disk.
	go test -run '^$$' -bench Disks -benchtime 1x -timeout 1h ./e2e

bench-scale: ## A cache of 10,000 models and 100,000 files. It takes 11 GiB of disk.
	go test -run '^$$' -bench Crowded -benchtime 1x -timeout 1h ./e2e

bench-start: ## Real vLLM to its first token, from each state; and what `stoke run` adds
	$(call with,vllm) go test -tags real -run '^$$' -bench 'EngineStart|RunOverhead' -benchtime 1x -timeout 2h ./e2e

bench-stores: ## A cold load from gs:// and az:// against one from s3://, behind the same limits
	go test -run '^$$' -bench Stores -benchtime 1x ./e2e

gpu-check: ## Load, attach and time a model on a GPU. DEVICE=cpu does the same in RAM.
	test -x bin/stoke || $(MAKE) build
	python3 -B python/gpu_check.py --device $(or $(DEVICE),cuda:0)

clean:
	rm -rf bin dist
