// The system's gRPC is not instrumented, so ThreadSanitizer sees none of its locks. These leave out what happens
// inside gRPC's own frames. No handler of ours runs under one, so all of our state is still checked.
extern "C" const char* __tsan_default_options() { return "halt_on_error=1 ignore_noninstrumented_modules=1"; }

extern "C" const char* __tsan_default_suppressions() { return "race:^grpc::\nrace:libgrpc\n"; }
