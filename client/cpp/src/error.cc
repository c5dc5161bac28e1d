#include "packcall/error.h"

namespace packcall {
namespace {

template <int kNumber = 1>
[[noreturn]] void raise_as_its_class(const Error& error) {
  if constexpr (kNumber <= static_cast<int>(Code::kSuperseded)) {
    if (error.code == Code{kNumber}) throw ErrorOf<Code{kNumber}>(error);
    raise_as_its_class<kNumber + 1>(error);
  } else {
    throw Error(error);
  }
}

}  // namespace

Error::Error(Code code, const std::string& message) : std::runtime_error(message), code(code) {
  const bool may_have_run = code >= Code::kOutcomeUnknown && code <= Code::kProtocolError;
  if (!may_have_run) ran = code == Code::kRemoteError;
}

void Error::raise() const { raise_as_its_class(*this); }

}  // namespace packcall
