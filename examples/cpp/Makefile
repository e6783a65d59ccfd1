# Builds against the libtorch inside the torch wheel that $(PYTHON) imports. `make run` does everything.
PYTHON ?= python
BUILD ?= build

TORCH := $(shell $(PYTHON) -c "import importlib.util as u; print(u.find_spec('torch').submodule_search_locations[0])")
CXXFLAGS ?= -O1

.PHONY: all run clean

all: $(BUILD)/main $(BUILD)/model.pt2

run: all
	$(BUILD)/main $(BUILD)/model.pt2 3,1,5 2 4,0,7,1

$(BUILD)/main: main.cpp | $(BUILD)
	$(CXX) -std=c++20 $(CXXFLAGS) -isystem $(TORCH)/include $< -o $@ \
		-L$(TORCH)/lib -Wl,-rpath,$(TORCH)/lib -ltorch_cpu -lc10

$(BUILD)/model.pt2: export.py | $(BUILD)
	$(PYTHON) $< $@

$(BUILD):
	mkdir -p $@

clean:
	$(RM) $(BUILD)/main $(BUILD)/model.pt2
