# Test builds of the library, each in build/native/$(VARIANT)/. Run from the repository's root:
#
#   make -f tests/native/build.mk BACKEND=cuda SANITIZE=thread
#
# BACKEND=cuda compiles the CUDA sources as plain C++ against tests/native/cuda_on_host, and
# registers them for CPU tensors. _TORCH_SPARSEGRAD_LIBRARY makes the package load the result.
PYTHON ?= python3
BACKEND ?= cpu
SANITIZE ?= address
SOURCE ?= csrc
OUT ?= build/native/$(BACKEND)-$(SANITIZE)

TORCH_FOLDER := $(shell $(PYTHON) -c "import importlib.util as u; print(*u.find_spec('torch').submodule_search_locations)")
SANITIZERS_address := -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all
SANITIZERS_thread := -fsanitize=thread
SANITIZERS_fuzzer := $(SANITIZERS_address) -fsanitize=fuzzer-no-link -Wno-error -Wno-pass-failed
OPTIMISE_cpu := -O1
OPTIMISE_cuda := -O0
FLAGS := -std=c++20 $(OPTIMISE_$(BACKEND)) -g1 -fPIC -fvisibility=hidden -fopenmp-simd \
	-ffp-contract=off -Wall -Wextra -Werror $(SANITIZERS_$(SANITIZE)) \
	-DTORCH_TARGET_VERSION=0x020b000000000000 -isystem $(TORCH_FOLDER)/include \
	-I$(SOURCE) -I$(SOURCE)/$(BACKEND) -Itests/native/cuda_on_host

FOLDERS_ops := $(SOURCE)/ops
FOLDERS_serving := $(SOURCE)/serving
FOLDERS_kernels := $(addprefix $(SOURCE)/,device lookup index exchange ragged features csr)
files_of = $(wildcard $(FOLDERS_$(1):%=%/*.cpp))
FILES := $(call files_of,ops) $(call files_of,serving) $(call files_of,kernels) \
	$(wildcard $(SOURCE)/rules/*.cpp $(SOURCE)/$(BACKEND)/*.c[pu]*)
# These groups are each compiled as one source, as their files share most of their inline code.
JOINED_cpu := ops serving
JOINED_cuda := ops serving kernels
JOINED := $(JOINED_$(BACKEND))
APART := $(filter-out $(foreach each,$(JOINED),$(call files_of,$(each))),$(FILES))
OBJECTS := $(JOINED:%=$(OUT)/%.o) $(APART:$(SOURCE)/%=$(OUT)/%.o)
as_one_source = $(addprefix -include ,$(call files_of,$(1))) -x c++ /dev/null
ifeq ($(BACKEND),cuda)
OBJECTS += $(OUT)/threads.o
endif

$(OUT)/library.so: $(OBJECTS)
	$(CXX) $(FLAGS) -shared $^ -L$(TORCH_FOLDER)/lib -ltorch_cpu -pthread -o $@

$(OUT)/ops.o: $(FOLDERS_ops)
$(OUT)/serving.o: $(FOLDERS_serving)
$(OUT)/kernels.o: $(FOLDERS_kernels)
$(JOINED:%=$(OUT)/%.o): $(OUT)/%.o:
	@mkdir -p $(@D)
	$(CXX) $(FLAGS) -MMD -MP -c $(call as_one_source,$*) -o $@

$(OUT)/%.o: $(SOURCE)/%
	@mkdir -p $(@D)
	$(CXX) $(FLAGS) -MMD -MP -x c++ -c $< -o $@

$(OUT)/threads.o: tests/native/cuda_on_host/threads.cpp
	@mkdir -p $(@D)
	$(CXX) $(FLAGS) -O2 -fno-sanitize=all -DSANITIZE_$(SANITIZE) -MMD -MP -c $< -o $@

-include $(OBJECTS:.o=.d)

# The decoders' fuzz target. Without libFuzzer it is a program that replays the files it is given.
DECODERS := $(patsubst %,$(OUT)/%.cpp.o,device/block_copy device/checks device/faults device/host_reads lookup/bag_gains lookup/indexing \
	lookup/products lookup/terms csr/csr_decode ragged/ragged_layout features/encoder)
DRIVER_fuzzer := -fsanitize=fuzzer
DRIVER_address := -DREPLAY
$(OUT)/decoders: $(wildcard tests/native/fuzz_*.cpp) $(DECODERS) $(filter $(OUT)/cpu/%,$(OBJECTS))
	$(CXX) $(FLAGS) $(DRIVER_$(SANITIZE)) $^ -o $@

.PHONY: ops-syntax
ops-syntax:
	$(CXX) $(FLAGS) -fsyntax-only $(call as_one_source,ops)
	$(CXX) $(FLAGS) -fsyntax-only $(call as_one_source,serving)
	$(CXX) $(FLAGS) -fsyntax-only -DUSE_CUDA $(call as_one_source,ops)

# The sources that both backends share are checked once, with the CPU's. One rule brings in
# cuda/update.h.
TIDIED := $(if $(filter cpu,$(BACKEND)),$(FILES),$(filter %.cu %/ftrl.cpp,$(FILES)))
.PHONY: tidy
tidy: $(TIDIED:%=tidy/%)
tidy/%:
	clang-tidy --quiet $* -- -x c++ $(filter -std% -D% -I% -fopenmp-simd,$(FLAGS)) -isystem $(TORCH_FOLDER)/include
