// What functions take and return.
#pragma once

#include <complex>
#include <cstdint>
#include <iosfwd>
#include <limits>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <variant>
#include <vector>

#include "packcall/error.h"
#include "packcall/tensor.h"

namespace packcall {

class Function;
class Stream;
class Value;

namespace detail {

struct RefState;
struct StreamState;

template <class T, template <class...> class Template>
inline constexpr bool kIs = false;
template <template <class...> class Template, class... Parts>
inline constexpr bool kIs<Template<Parts...>, Template> = true;

template <class T>
inline constexpr bool kIsInteger = std::is_integral_v<T> && sizeof(T) <= 8 && !std::is_same_v<T, bool> &&
                                   !std::is_same_v<T, char>;

}  // namespace detail

using None = std::monostate;
using List = std::vector<Value>;
using Dict = std::vector<std::pair<Value, Value>>;

struct Tuple {
  List items;
};

// A std::string is text, and must be UTF-8.
struct Bytes {
  std::string data;
};

// A device of the server's, such as {"cuda", 1}.
struct Engine {
  std::string kind;
  uint32_t index = 0;
};

// A type that travels as another value, such as "packcall.date".
class Extension {
 public:
  Extension(std::string name, Value value);
  const std::string& name() const { return name_; }
  const Value& value() const { return *value_; }

 private:
  std::string name_;
  std::shared_ptr<const Value> value_;
};

// A value, object or function that stays on the server, until the last copy of this is destroyed.
class Ref {
 public:
  explicit Ref(std::shared_ptr<const detail::RefState> state) : state_(std::move(state)) {}

  // An object's method or, with no name, the function that this is.
  Function function(std::string name = "") const;
  template <class... Args>
  Value call(std::string method, Args&&... args) const;
  Value fetch() const;

  const std::string& type_name() const;
  const detail::RefState& state() const { return *state_; }

 private:
  std::shared_ptr<const detail::RefState> state_;
};

class Value {
 public:
  // uint64_t holds only what int64_t cannot.
  using Variant = std::variant<None, bool, int64_t, uint64_t, double, std::complex<double>, std::string, Bytes, DType,
                               Engine, Tensor, List, Tuple, Dict, Ref, Extension, std::shared_ptr<detail::StreamState>>;

  Value() = default;
  Value(None) {}
  Value(std::nullptr_t) {}
  // As a template, it takes no pointer for a bool and no char for a number.
  template <class T, std::enable_if_t<std::is_same_v<T, bool>, int> = 0>
  Value(T truth) : held_(std::in_place_type<bool>, truth) {}
  template <class T, std::enable_if_t<detail::kIsInteger<T>, int> = 0>
  Value(T number) : held_(static_cast<int64_t>(number)) {
    if (std::is_unsigned_v<T> && std::get<int64_t>(held_) < 0) held_ = static_cast<uint64_t>(number);
  }
  template <class T, std::enable_if_t<std::is_same_v<T, float> || std::is_same_v<T, double>, int> = 0>
  Value(T number) : held_(double{number}) {}
  template <class T>
  Value(std::complex<T> number) : held_(std::complex<double>(number)) {}
  Value(const char* text) : held_(std::string(text)) {}
  Value(std::string_view text) : held_(std::string(text)) {}
  Value(std::string text) : held_(std::move(text)) {}
  Value(Bytes bytes) : held_(std::move(bytes)) {}
  Value(DType dtype) : held_(dtype) {}
  Value(Engine engine) : held_(std::move(engine)) {}
  Value(Tensor tensor) : held_(std::move(tensor)) {}
  Value(List items) : held_(std::move(items)) {}
  Value(Tuple tuple) : held_(std::move(tuple)) {}
  Value(Dict entries) : held_(std::move(entries)) {}
  Value(Ref ref) : held_(std::move(ref)) {}
  Value(Extension extension) : held_(std::move(extension)) {}
  Value(const Stream& stream);
  template <class T>
  Value(const std::vector<T>& items) : held_(List(items.begin(), items.end())) {}
  template <class K, class V>
  Value(const std::map<K, V>& entries) : held_(Dict(entries.begin(), entries.end())) {}
  template <class T>
  Value(const std::optional<T>& maybe) : Value(maybe ? Value(*maybe) : Value()) {}

  // T is one of the variant's.
  template <class T>
  bool is() const {
    return std::holds_alternative<T>(held_);
  }
  const Variant& variant() const { return held_; }

  // T is one of the variant's, any number that the value fits, or a vector, map or optional of such. Throws WrongType.
  template <class T>
  T as() const;

  // An item of a list or tuple, and a dict's value for a text. They throw WrongType or std::out_of_range.
  const Value& operator[](size_t index) const { return items().at(index); }
  const Value& operator[](std::string_view key) const;

 private:
  const List& items() const { return is<Tuple>() ? get<Tuple>().items : get<List>(); }
  template <class T>
  const T& get() const {
    if (!is<T>()) refuse(kind_name(index_of<T>()));
    return std::get<T>(held_);
  }
  template <class T, size_t kIndex = 0>
  static constexpr size_t index_of() {
    if constexpr (std::is_same_v<T, std::variant_alternative_t<kIndex, Variant>>) {
      return kIndex;
    } else {
      return index_of<T, kIndex + 1>();
    }
  }
  static const char* kind_name(size_t index);
  [[noreturn]] void refuse(const std::string& expected) const;

  Variant held_;
};

template <class T>
T Value::as() const {
  if constexpr (std::is_same_v<T, Value>) {
    return *this;
  } else if constexpr (detail::kIsInteger<T>) {
    constexpr auto kLeast = int64_t{std::numeric_limits<T>::min()};
    constexpr auto kMost = uint64_t{std::numeric_limits<T>::max()};
    const bool is_negative = !is<uint64_t>() && get<int64_t>() < 0;
    const uint64_t bits = is<uint64_t>() ? get<uint64_t>() : static_cast<uint64_t>(get<int64_t>());
    if (is_negative ? get<int64_t>() < kLeast : bits > kMost) {
      refuse("int from " + std::to_string(kLeast) + " to " + std::to_string(kMost));
    }
    return static_cast<T>(bits);
  } else if constexpr (std::is_floating_point_v<T>) {
    if (is<uint64_t>()) return static_cast<T>(get<uint64_t>());
    return is<int64_t>() ? static_cast<T>(get<int64_t>()) : static_cast<T>(get<double>());
  } else if constexpr (detail::kIs<T, std::optional>) {
    return is<None>() ? T() : T(as<typename T::value_type>());
  } else if constexpr (detail::kIs<T, std::map>) {
    T map;
    for (const auto& [key, value] : get<Dict>()) {
      map.emplace(key.template as<typename T::key_type>(), value.template as<typename T::mapped_type>());
    }
    return map;
  } else if constexpr (detail::kIs<T, std::vector> && !std::is_same_v<T, Dict>) {
    T vector;
    for (const Value& item : items()) vector.push_back(item.as<typename T::value_type>());
    return vector;
  } else {
    return get<T>();
  }
}

// Compilers disagree on whether List{List{}} is nested. list(list()) always is.
template <class... Items>
List list(Items&&... items) {
  List made;
  (made.emplace_back(std::forward<Items>(items)), ...);
  return made;
}

template <class... Items>
Tuple tuple(Items&&... items) {
  return {packcall::list(std::forward<Items>(items)...)};
}

// Much as Python's repr. It leaves out a tensor's elements, and a ref's id, which is a secret.
std::ostream& operator<<(std::ostream& out, const Value& value);

}  // namespace packcall
