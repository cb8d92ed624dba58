PYTHON ?= python3

.PHONY: demo test

demo test:
	$(PYTHON) run.py $@
