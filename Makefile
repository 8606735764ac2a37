# make pack MODEL=smollm2-135m CHIP=v75 [LAYOUT=dropin] [SCHEME=exact] [RUNTIME=2.47] [SOURCE=DIR] [OUT=dist] [JOBS=N]
PYTHON ?= python3
VENV ?= .venv
OUT ?= dist
BIN := $(VENV)/bin

# The shell reads these from its environment, so that a value is never taken for a command.
SETTINGS := MODEL CHIP LAYOUT SCHEME RUNTIME SOURCE OUT JOBS REPO SIGN PUBLIC_KEY
$(foreach name,$(SETTINGS),$(eval override $(name) := $$(value $(name))))
export $(SETTINGS)

.PHONY: help pack test lint audit publish bench

help:
	@echo 'make pack MODEL=smollm2-135m CHIP=v75   build a pack (also LAYOUT=, SCHEME=, RUNTIME=, SOURCE=, OUT=, JOBS=)'
	@echo 'make audit [REPO=owner/name]            check dist/, a repository or a URL against its manifests (also PUBLIC_KEY=)'
	@echo 'make publish REPO=owner/name            publish dist/ to the Hub, or to REPO=./folder (also SIGN=)'
	@echo 'make test, make lint, make bench        the tests, the linters, the benchmarks'

pack: $(VENV)/.build
	$(if $(and $(MODEL),$(CHIP)),,$(error Name a model and a chip: make pack MODEL=smollm2-135m CHIP=v75))
	@$(BIN)/npupack build --chip "$$CHIP" --out "$$OUT" $${RUNTIME:+--set "runtime=$$RUNTIME"} \
		$${LAYOUT:+--set "layout=$$LAYOUT"} $${SCHEME:+--set "scheme=$$SCHEME"} \
		$${SOURCE:+--source "$$SOURCE"} $${JOBS:+--jobs "$$JOBS"} -- "$$MODEL"

audit: $(VENV)/.base
	@$(BIN)/npupack audit $${SOURCE:+--source "$$SOURCE"} $${PUBLIC_KEY:+--key "$$PUBLIC_KEY"} -- "$${REPO:-$$OUT}"

publish: $(VENV)/.base
	$(if $(REPO),,$(error Name the repository: make publish REPO=owner/name))
	@$(BIN)/npupack publish --repo "$$REPO" $${SIGN:+--sign "$$SIGN"} -- "$$OUT"

test: $(VENV)/.dev
	$(BIN)/pytest -q -n auto --dist worksteal

lint: $(VENV)/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache --no-logo

bench: $(VENV)/.dev
	$(BIN)/python -m benchmarks.audit
	$(BIN)/python -m benchmarks.releases
	$(BIN)/python -m benchmarks

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) and sys.exit(); sys.exit("npupack needs Python 3.11 or newer: set PYTHON=")'
	@$(PYTHON) -m venv $(VENV)

$(VENV)/.base $(VENV)/.build $(VENV)/.dev: $(VENV)/.%: pyproject.toml | $(BIN)/pip
	@echo 'Installing npupack into $(VENV), once. This can take a few minutes.' >&2
	$(if $(filter base,$*),,@scripts/cpu-torch $(BIN)/pip)
	@$(BIN)/pip install --editable '.$(if $(filter base,$*),,[$*])' > $(VENV)/install.log 2>&1 \
		|| { tail -n 20 $(VENV)/install.log; echo 'The whole log is in $(VENV)/install.log'; exit 1; } >&2
	@touch $@ $(VENV)/.base $(if $(filter dev,$*),$(VENV)/.build)
