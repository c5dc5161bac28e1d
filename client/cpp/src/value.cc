#include "packcall/value.h"

#include <array>
#include <charconv>
#include <iomanip>
#include <ostream>
#include <sstream>

namespace packcall {
namespace {

struct Printer {
  void operator()(None /*none*/) { out << "None"; }
  void operator()(bool truth) { out << (truth ? "True" : "False"); }
  void operator()(int64_t number) { out << std::to_string(number); }
  void operator()(uint64_t number) { out << std::to_string(number); }
  void operator()(double number) {
    std::array<char, 32> digits{};
    const std::string text(digits.data(), std::to_chars(digits.data(), digits.data() + digits.size(), number).ptr);
    out << text << (text.find_first_of(".en") == std::string::npos ? ".0" : "");
  }
  void operator()(std::complex<double> number) { out << "complex" << Value(tuple(number.real(), number.imag())); }
  void operator()(const std::string& text) { out << std::quoted(text); }
  void operator()(const Bytes& bytes) { out << 'b' << std::quoted(bytes.data); }
  void operator()(DType dtype) { out << dtype.name(); }
  void operator()(const Engine& engine) { out << engine.kind << ':' << engine.index; }
  void operator()(const Tensor& tensor) { out << tensor.dtype().name() << Value(tensor.shape()); }
  void operator()(const List& items) { print('[', items, ']'); }
  void operator()(const Tuple& tuple) { print('(', tuple.items, ')'); }
  void operator()(const Dict& entries) { print('{', entries, '}'); }
  void operator()(const Ref& ref) { out << "<ref " << &ref.state() << " to " << ref.type_name() << '>'; }
  void operator()(const Extension& extension) { out << extension.name() << '(' << extension.value() << ')'; }
  void operator()(const std::shared_ptr<detail::StreamState>& /*stream*/) { out << "<stream>"; }

  void print(const Value& item) { out << item; }
  void print(const std::pair<Value, Value>& entry) { out << entry.first << ": " << entry.second; }
  template <class Items>
  void print(char open, const Items& items, char close) {
    out << open;
    for (const auto& item : items) {
      if (&item != items.data()) out << ", ";
      print(item);
    }
    out << close;
  }

  std::ostream& out;
};

}  // namespace

Extension::Extension(std::string name, Value value)
    : name_(std::move(name)), value_(std::make_shared<Value>(std::move(value))) {}

const Value& Value::operator[](std::string_view key) const {
  for (const auto& [name, value] : get<Dict>()) {
    if (name.is<std::string>() && name.get<std::string>() == key) return value;
  }
  throw std::out_of_range("the dict has no key \"" + std::string(key) + '"');
}

const char* Value::kind_name(size_t index) {
  static constexpr std::array kNames = {"None",  "bool",  "int",   "int",       "float",  "complex",
                                        "str",   "bytes", "dtype", "Engine",    "tensor", "list",
                                        "tuple", "dict",  "ref",   "extension", "stream"};
  static_assert(kNames.size() == std::variant_size_v<Variant>);
  return kNames.at(index);
}

void Value::refuse(const std::string& expected) const {
  std::ostringstream message;
  message << "expected " << expected << ", got " << kind_name(held_.index());
  if (is<int64_t>() || is<uint64_t>()) message << ' ' << *this;
  throw WrongType(message.str());
}

std::ostream& operator<<(std::ostream& out, const Value& value) {
  std::visit(Printer{out}, value.variant());
  return out;
}

}  // namespace packcall
