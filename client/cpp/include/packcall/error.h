// How a call fails.
#pragma once

#include <optional>
#include <stdexcept>
#include <string>
#include <utility>

namespace packcall {

// The numbers are those of error.proto.
enum class Code {
  kUnsupportedValue = 1,
  kBadArgument,
  kFunctionNotFound,
  kStaleRef,
  kLimitExceeded,
  kUnauthenticated,
  kUnavailable,
  kRemoteError,
  kOutcomeUnknown,
  kWorkerCrashed,
  kDeadlineExceeded,
  kCancelled,
  kProtocolError,
  kNotFound,
  kPermissionDenied,
  kSuperseded,
};

class Error : public std::runtime_error {
 public:
  // `ran` starts as the code implies.
  Error(Code code, const std::string& message);

  // Throws a copy that has the class of its code.
  [[noreturn]] void raise() const;

  Code code;
  // Whether the function ran. Empty if it may have: only `ran == false` makes a second try safe.
  std::optional<bool> ran;
  // Why the server refused, where the code does not say: "starting", "draining", "busy" and so on.
  std::string reason;
  // Of a RemoteError: the exception's class, the nearest common Python one, and where it was raised.
  std::string kind, builtin, traceback;
};

template <Code kCode>
class ErrorOf : public Error {
 public:
  explicit ErrorOf(const std::string& message) : Error(kCode, message) {}
  explicit ErrorOf(const Error& error) : Error(error) {}
};

using UnsupportedValue = ErrorOf<Code::kUnsupportedValue>;
using BadArgument = ErrorOf<Code::kBadArgument>;
using FunctionNotFound = ErrorOf<Code::kFunctionNotFound>;
using StaleRef = ErrorOf<Code::kStaleRef>;
using LimitExceeded = ErrorOf<Code::kLimitExceeded>;
using Unauthenticated = ErrorOf<Code::kUnauthenticated>;
using Unavailable = ErrorOf<Code::kUnavailable>;
using RemoteError = ErrorOf<Code::kRemoteError>;
using OutcomeUnknown = ErrorOf<Code::kOutcomeUnknown>;
using WorkerCrashed = ErrorOf<Code::kWorkerCrashed>;
using DeadlineExceeded = ErrorOf<Code::kDeadlineExceeded>;
using Cancelled = ErrorOf<Code::kCancelled>;
using ProtocolError = ErrorOf<Code::kProtocolError>;
using NotFound = ErrorOf<Code::kNotFound>;
using PermissionDenied = ErrorOf<Code::kPermissionDenied>;
using Superseded = ErrorOf<Code::kSuperseded>;

// A value was read as what it is not. This is no Error, since it says nothing about a call.
class WrongType : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

}  // namespace packcall
