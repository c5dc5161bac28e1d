// A packcall client on the generated stubs alone. Start `packcall serve packcall_server.conformance`, then:
//
//   make -C examples/cpp && examples/cpp/build/client 127.0.0.1:50051
#include <grpcpp/grpcpp.h>

#include <algorithm>
#include <chrono>
#include <cstring>
#include <iostream>
#include <stdexcept>
#include <string>
#include <vector>

#include "packcall/v1/service.grpc.pb.h"

namespace pc = packcall::v1;
using Stub = pc::PackcallService::Stub;
using Stream = grpc::ClientReaderWriter<pc::ExchangeRequest, pc::ExchangeResponse>;

constexpr int64_t kChunkBytes = 1 << 20;

// Add the token here if the server has one: AddMetadata("authorization", "Bearer " + token).
struct Context : grpc::ClientContext {
  Context() { set_deadline(std::chrono::system_clock::now() + std::chrono::minutes(2)); }
};

void Require(bool condition, const std::string& otherwise) {
  if (!condition) throw std::runtime_error(otherwise);
}

void Require(const grpc::Status& status) { Require(status.ok(), status.error_message()); }

pc::CallResponse Call(Stub& stub, const pc::CallRequest& request) {
  Context context;
  pc::CallResponse response;
  Require(stub.Call(&context, request, &response));
  return response;
}

void Add(Stub& stub) {
  pc::CallRequest request;
  request.set_function("add");
  request.add_args()->set_int64(1);
  request.add_args()->set_int64(2);
  const int64_t sum = Call(stub, request).result().int64();
  std::cout << "add(1, 2) = " << sum << "\n";
}

void HoldObject(Stub& stub) {
  pc::CallRequest construct;
  construct.set_function("Counter");
  const pc::CallResponse counter = Call(stub, construct);

  // To hold it for longer than counter.lease_seconds(), call RenewLease at a third of that.
  pc::CallRequest increment;
  increment.set_ref(counter.result().ref().id());
  increment.set_lease(counter.lease());
  increment.set_function("increment");
  Call(stub, increment);
  const int64_t count = Call(stub, increment).result().int64();
  std::cout << "the counter is at " << count << "\n";

  Context context;
  pc::CloseLeaseRequest close;
  pc::CloseLeaseResponse closed;
  close.set_lease(counter.lease());
  Require(stub.CloseLease(&context, close, &closed));
}

pc::ExchangeResponse Read(Stream& stream, pc::ExchangeResponse::FrameCase expected) {
  pc::ExchangeResponse frame;
  do {
    if (!stream.Read(&frame)) throw std::runtime_error("the stream ended: " + stream.Finish().error_message());
  } while (frame.has_heartbeat());
  Require(!frame.has_failure(), frame.failure().error().message());
  Require(!frame.has_goodbye(), "the server is shutting down");
  Require(frame.frame_case() == expected, "the server sent a frame out of order");
  return frame;
}

// A write fails only on a stream that has ended, and the next Read says why it did.
void WriteBody(Stream& stream, const char* body, int64_t size) {
  pc::ExchangeRequest frame;
  pc::Chunk& chunk = *frame.mutable_chunk();
  for (int64_t begin = 0; begin < size; begin += kChunkBytes) {
    const int64_t end = std::min(begin + kChunkBytes, size);
    chunk.mutable_segment()->set_begin(begin);
    chunk.mutable_segment()->set_end(end);
    chunk.set_data(body + begin, end - begin);
    if (!stream.Write(frame)) return;
  }
}

void ReadBody(Stream& stream, char* body, int64_t size) {
  for (int64_t received = 0; received < size;) {
    const pc::ExchangeResponse frame = Read(stream, pc::ExchangeResponse::kChunk);
    const pc::Chunk& chunk = frame.chunk();
    const int64_t end = received + static_cast<int64_t>(chunk.data().size());
    Require(chunk.segment().begin() == received && chunk.segment().end() == end && end <= size,
            "a chunk is out of place");
    std::memcpy(body + received, chunk.data().data(), chunk.data().size());
    received = end;
  }
}

// Behind a proxy, a call that runs for long should send a Heartbeat each second.
// Elements are little-endian on the wire, as they are in memory on x86 and Arm.
void StreamTensor(Stub& stub) {
  std::vector<float> input(16 << 20), output(input.size());
  for (size_t i = 0; i < input.size(); ++i) input[i] = static_cast<float>(i);
  const int64_t size = input.size() * sizeof(float);

  Context context;
  const auto stream = stub.Exchange(&context);
  Read(*stream, pc::ExchangeResponse::kHello);

  pc::ExchangeRequest header;
  header.mutable_call()->set_function("scale");
  pc::Payload& arguments = *header.mutable_call()->mutable_arguments();
  arguments.set_body_size(size);
  pc::Tensor& tensor = *arguments.add_values()->mutable_tensor();
  tensor.mutable_dtype()->set_code(pc::TYPE_CODE_FLOAT);
  tensor.mutable_dtype()->set_bits(32);
  tensor.add_shape(input.size());
  tensor.mutable_segment()->set_end(size);
  arguments.add_values()->set_float64(0.5);
  stream->Write(header);
  WriteBody(*stream, reinterpret_cast<const char*>(input.data()), size);

  // The one tensor is the whole body. With several, each one's segment says where its bytes are.
  const pc::Payload result = Read(*stream, pc::ExchangeResponse::kResult).result().payload();
  Require(result.values_size() == 1 && result.values(0).has_tensor() && result.body_size() == size,
          "the result is not a tensor of the input's size");
  ReadBody(*stream, reinterpret_cast<char*>(output.data()), size);

  // The stream could carry another call now. A half-close before the result would have cancelled this one.
  stream->WritesDone();
  for (pc::ExchangeResponse goodbye; stream->Read(&goodbye);) {
  }
  Require(stream->Finish());

  Require(std::equal(input.begin(), input.end(), output.begin(), [](float x, float y) { return y == x / 2; }),
          "the result is wrong");
  std::cout << "scaled " << (size >> 20) << " MiB\n";
}

int main(int argc, char** argv) {
  const std::string address = argc > 1 ? argv[1] : "127.0.0.1:50051";
  const auto stub = pc::PackcallService::NewStub(grpc::CreateChannel(address, grpc::InsecureChannelCredentials()));
  try {
    Add(*stub);
    HoldObject(*stub);
    StreamTensor(*stub);
  } catch (const std::runtime_error& error) {
    std::cerr << "error: " << error.what() << "\n";
    return 1;
  }
}
