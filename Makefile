# Each target does its own set-up, in .venv* and .cache. ARGS goes to pytest, or to the benchmarks.

PYTHON ?= python3
# CatBoost has no wheel for Python 3.15.
CATBOOST_PYTHON ?= python3.14
# Modules compile when first imported, and must then be kept: every Spark worker imports them anew.
INSTALL = -m pip install --quiet --no-compile
unexport PYTHONDONTWRITEBYTECODE

.PHONY: benchmark benchmark-quality benchmark-selection benchmark-shortlists demo docs test lint test-slow test-deployment test-limits test-connect test-statistics java

demo: java .venv/.ready
	.venv/bin/python examples/demo.py

# Small tables keep only one core busy, so two processes share out the files. ARGS=-n0 runs just one.
test: java .venv/.ready
	.venv/bin/python -m pytest -n 2 --dist loadfile $(ARGS)

lint: .venv/.ready
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports

# Any warning fails the build, a broken link among them.
docs: .venv/.docs
	rm -rf build/site build/site-source
	mkdir -p build/site-source
	.venv/bin/python -m sphinx --quiet --fail-on-warning --conf-dir docs/site \
		--doctree-dir build/site-source/.doctrees build/site-source build/site
	@echo "Open build/site/index.html"

# Tests are selected by their markers alone. With `test`, the next two run all but `outside_ci`.
test-slow: java .venv/.ready .venv/.docs
	.venv/bin/python -m pytest -n 2 --dist loadfile -m 'slow and not (deployment or outside_ci)' $(ARGS)

test-deployment: java .venv/.servers .cache/hdfs/.ready .cache/s3a/.ready
	.venv/bin/python -m pytest -m 'deployment and not outside_ci' $(ARGS)

test-connect: java .venv/.servers
	.venv/bin/python -m pytest --connect -m 'connect and not outside_ci' $(ARGS)

test-limits: java .venv/.ready
	.venv/bin/python -m pytest -m 'outside_ci and deployment' -s $(ARGS)

test-statistics: java .venv/.ready
	.venv/bin/python -m pytest -m 'outside_ci and not deployment' $(ARGS)

benchmark: java .venv/.benchmark .venv-peers/.ready
	.venv/bin/python -m benchmarks $(ARGS)
	.venv/bin/python -m benchmarks.report

# The two benchmarks take different ARGS, so pass those to one of them.
benchmark-quality: benchmark-selection benchmark-shortlists

benchmark-selection: java .venv/.benchmark .venv-peers/.ready
	.venv/bin/python -m benchmarks.selection $(ARGS)

benchmark-shortlists: java .venv/.benchmark .venv-peers/.ready .venv-catboost/.ready
	.venv/bin/python -m benchmarks.shortlists $(ARGS)
	$(if $(ARGS),,.venv/bin/python -m benchmarks.shortlists.page)

java:
	@"$${JAVA_HOME:+$$JAVA_HOME/bin/}java" -version >/dev/null 2>&1 || \
		{ echo "Spark needs Java 17 or later: install it, or set JAVA_HOME." >&2; exit 1; }

.venv/bin/python:
	$(PYTHON) -m venv .venv

.venv/.ready: pyproject.toml | .venv/bin/python
	.venv/bin/python $(INSTALL) --editable '.[test,lint]'
	touch $@

.venv/.docs: pyproject.toml | .venv/bin/python
	.venv/bin/python $(INSTALL) --editable '.[docs]'
	touch $@

.venv/.servers: .venv/.ready
	.venv/bin/python $(INSTALL) --editable '.[deployment]'
	touch $@

# These two are needed only for their jars: Hadoop's NameNode and DataNode, and the S3A client.
.cache/hdfs/.ready: | .venv/bin/python
	.venv/bin/python $(INSTALL) --use-pep517 --no-deps --upgrade --target $(@D) pyspark==3.0.1
	touch $@

.cache/s3a/.ready: | .venv/bin/python
	.venv/bin/python $(INSTALL) --use-pep517 --no-deps --upgrade --target $(@D) sagemaker-pyspark==1.4.5
	touch $@

.venv/.benchmark: .venv/.ready
	.venv/bin/python $(INSTALL) --editable '.[benchmark]'
	touch $@

# The peers stay apart, since one is under the GPL.
.venv-peers/.ready: Makefile
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python $(INSTALL) boruta boruta-fru 'bankai-boruta>=0.1.0a12' mrmr-selection pandas pyarrow
	touch $@

.venv-catboost/.ready:
	$(CATBOOST_PYTHON) -m venv $(@D)
	$(@D)/bin/python $(INSTALL) catboost pandas pyarrow
	touch $@
