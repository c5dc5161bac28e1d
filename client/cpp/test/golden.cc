// Runs the golden cases that test_cpp_golden.py serves. Each line of input is "call NUMBER" or "iterate NUMBER", and
// each line of output is JSON for what came of it. A result is also sent back, to the function "back NUMBER".
#include <packcall/client.h>

#include <iomanip>
#include <iostream>
#include <sstream>

using namespace packcall;

namespace {

std::string hex(std::string_view bytes) {
  std::ostringstream out;
  for (const char byte : bytes) out << std::hex << std::setw(2) << std::setfill('0') << (byte & 0xFF);
  return out.str();
}

// The meanings of tests/conformance/README.md, but with texts and a tensor's bytes in hexadecimal. Dicts and lists of
// such texts print as JSON.
struct Meaning {
  static Value of(const Value& value) { return std::visit(Meaning(), value.variant()); }
  static Value tagged(const char* tag, Value value) { return Dict{{tag, std::move(value)}}; }
  static std::string printed(const Value& value) {
    std::ostringstream out;
    out << value;
    return out.str();
  }

  Value operator()(None /*none*/) { return tagged("constant", "None"); }
  Value operator()(bool truth) { return tagged("constant", printed(truth)); }
  Value operator()(int64_t number) { return tagged("int", printed(number)); }
  Value operator()(uint64_t number) { return tagged("int", printed(number)); }
  Value operator()(double number) { return tagged("float", printed(number)); }
  Value operator()(std::complex<double> number) { return tagged("complex", list(number.real(), number.imag())); }
  Value operator()(const std::string& text) { return tagged("text", hex(text)); }
  Value operator()(const Bytes& bytes) { return tagged("bytes", hex(bytes.data)); }
  Value operator()(DType dtype) { return tagged("dtype", dtype.name()); }
  Value operator()(const Engine& engine) { return tagged("engine", list(engine.kind, engine.index)); }
  Value operator()(const Tensor& tensor) {
    List parts;
    if (tensor.dtype().bits == 0) {
      for (const std::string& element : tensor.strings()) parts.emplace_back(hex(element));
    } else {
      parts.emplace_back(hex({static_cast<const char*>(tensor.bytes()), tensor.byte_size()}));
    }
    return tagged("tensor", list(tensor.dtype().name(), tensor.shape(), parts));
  }
  Value operator()(const List& items) {
    List meanings;
    for (const Value& item : items) meanings.push_back(of(item));
    return meanings;
  }
  Value operator()(const Tuple& tuple) { return tagged("tuple", of(tuple.items)); }
  Value operator()(const Dict& entries) {
    List pairs;
    for (const auto& [key, value] : entries) pairs.emplace_back(list(of(key), of(value)));
    return tagged("dict", pairs);
  }
  Value operator()(const Extension& extension) {
    return tagged("extension", list(extension.name(), of(extension.value())));
  }
  template <class Other>
  Value operator()(const Other& /*other*/) {
    throw std::logic_error("no golden case has a ref or a stream");
  }
};

}  // namespace

int main(int /*argc*/, char** argv) {
  for (std::string mode, number; std::cin >> mode >> number;) {
    const Client client(argv[1]);
    const Function function = client.function(number).timeout(Seconds(60));
    Dict outcome;
    List items;
    try {
      if (mode == "iterate") {
        for (const Value& item : function.iterate()) items.push_back(Meaning::of(item));
      } else {
        const Value result = function();
        outcome.emplace_back("means", Meaning::of(result));
        Client(argv[1]).call("back " + number, result);
      }
    } catch (const Error& error) {
      const char* ran = error.ran ? (*error.ran ? "yes" : "no") : "maybe";
      outcome.emplace_back("error", Dict{{"code", static_cast<int>(error.code)},
                                         {"ran", ran},
                                         {"message", error.what()},
                                         {"kind", error.kind},
                                         {"traceback", error.traceback}});
    }
    outcome.emplace_back("items", items);
    std::cout << outcome << std::endl;
  }
}
