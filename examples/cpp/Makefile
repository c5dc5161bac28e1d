# On Debian: apt-get install g++ make pkg-config libgrpc++-dev libprotobuf-dev protobuf-compiler-grpc
PROTOS := ../../protos
STUBS := $(addprefix build/packcall/v1/,error.pb value.pb exchange.pb service.pb service.grpc.pb)
FLAGS := -std=c++17 -isystem build $(shell pkg-config --cflags grpc++ protobuf)

build/client: build/client.o $(STUBS:=.o)
	$(CXX) $(LDFLAGS) $^ $(shell pkg-config --libs grpc++ protobuf) -o $@

build/client.o: client.cc build/.generated
	$(CXX) $(FLAGS) -Wall -Wextra $(CXXFLAGS) -c $< -o $@

$(STUBS:=.o): %.o: build/.generated
	$(CXX) $(FLAGS) $(CXXFLAGS) -c $*.cc -o $@

build/.generated: $(wildcard $(PROTOS)/packcall/v1/*.proto)
	mkdir -p build
	protoc -I$(PROTOS) --cpp_out=build --grpc_out=build --plugin=protoc-gen-grpc="$$(command -v grpc_cpp_plugin)" $^
	touch $@
