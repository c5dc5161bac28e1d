LANGUAGES := build/languages
BUF := $(LANGUAGES)/venv/bin/buf
RELEASED_PROTOS := protos/released.binpb

CPP := build/cpp
CPP_BUILDS := $(CPP)/installed $(CPP)/address $(CPP)/thread
CPP_FILES := $(wildcard client/cpp/include/packcall/* client/cpp/src/* client/cpp/test/*.cc examples/cpp/*.cc benchmarks/*.cc)
CPP_WARNINGS := -Wall -Wextra -Wpedantic -Werror
# As one translation unit, the library reads gRPC's and protobuf's headers once.
CMAKE := cmake -GNinja -S client/cpp -DCMAKE_UNITY_BUILD=ON -DCMAKE_UNITY_BUILD_BATCH_SIZE=0 --log-level=WARNING

.PHONY: test-languages lint-cpp bench-cpp lint-protos release-protos $(CPP_BUILDS)

# The programs that these tests also need are listed in .ci/steps. A test skips if its own is missing.
test-languages: $(VENV)/.test
	PATH="$$PATH:$(abspath $(LANGUAGES)/tools/bin)" $(BIN)/pytest tests/languages $(ARGS)

$(CPP)/installed:
	$(CMAKE) -B $(CPP)/release -DCMAKE_CXX_FLAGS="$(CPP_WARNINGS)"
	cmake --build $(CPP)/release
	cmake --install $(CPP)/release --prefix $@

$(CPP)/address: SANITIZERS := address,undefined
$(CPP)/thread: SANITIZERS := thread
$(CPP)/address $(CPP)/thread:
	$(CMAKE) -B $@ -DPACKCALL_TESTS=ON -DCMAKE_BUILD_TYPE=None \
	  -DCMAKE_CXX_FLAGS="$(CPP_WARNINGS) -g1 -fsanitize=$(SANITIZERS) -fno-sanitize-recover=all"
	cmake --build $@

# clang-tidy's path analysis looks only into the file that it is given, and takes minutes over the whole library.
# For that: make lint-cpp TIDIED='client/cpp/src/*.cc'
TIDIED := $(CPP)/release/CMakeFiles/packcall.dir/Unity/unity_0_cxx.cxx
lint-cpp: $(CPP)/installed
	clang-format --style=file:client/cpp/.clang-format --dry-run --Werror $(CPP_FILES)
	clang-tidy --quiet --config-file=client/cpp/.clang-tidy $(TIDIED) examples/cpp/robot.cc -- \
	  -std=c++17 -Iclient/cpp/include -isystem $(CPP)/release/generated -include packcall/dlpack.h

$(CPP)/bench: benchmarks/cpp.cc $(CPP)/installed
	$(CXX) -std=c++17 -O2 -I$(CPP)/installed/include $< $(CPP)/release/libpackcall.a \
	  $$(pkg-config --libs grpc++ protobuf) -o $@

bench-cpp: $(VENV)/.test $(CPP)/bench
	@$(BIN)/python -m benchmarks.cpp $(CPP)/bench $(ARGS)

lint-protos: $(BUF)
	$(BUF) lint
	$(BUF) breaking --against $(RELEASED_PROTOS)

# Run at a release: later changes to the protos must stay compatible with this image.
release-protos: $(BUF)
	$(BUF) build --path protos/packcall --exclude-source-info --output $(RELEASED_PROTOS)

$(BUF):
	$(PYTHON) -m venv $(LANGUAGES)/venv
	$(@D)/pip install --quiet --only-binary :all: buf-bin
