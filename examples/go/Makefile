# On Debian 12: apt-get install make golang-go golang-google-grpc-dev golang-github-golang-protobuf-1-5-dev \
#   protobuf-compiler protoc-gen-go protoc-gen-go-grpc
PROTOS := $(addprefix packcall/v1/,error.proto value.proto exchange.proto service.proto)

# Debian's Go libraries lie in a GOPATH, and the generated package, packcall/v1, goes in another.
build/client: main.go $(addprefix ../../protos/,$(PROTOS))
	mkdir -p build/src
	protoc -I../../protos --go_out=build/src --go-grpc_out=build/src $(PROTOS)
	GO111MODULE=off GOPATH=$(CURDIR)/build:/usr/share/gocode GOCACHE=$(CURDIR)/build/cache go build -o $@ main.go
