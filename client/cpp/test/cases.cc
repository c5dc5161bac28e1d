// `cases NAME ADDRESS` runs one case against packcall_server.conformance. tests/languages/test_cpp.py runs them all.
#include <packcall/client.h>
#include <packcall/dlpack.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <functional>
#include <iostream>
#include <numeric>
#include <sstream>
#include <thread>

using namespace packcall;
using namespace std::chrono_literals;
using Clock = std::chrono::steady_clock;

namespace {

std::string address;
std::map<std::string, void (*)(const Client&)> cases;

// A CASE runs against the shared server. A SCENE has its own, and asks its test to act on that.
#define CASE(name)                                                                 \
  void name(const Client& client);                                                 \
  [[maybe_unused]] const bool name##_is_known = cases.emplace(#name, name).second; \
  void name([[maybe_unused]] const Client& client)
#define SCENE CASE

void check(bool holds, const std::string& what, int line) {
  if (holds) return;
  std::cerr << "cases.cc:" << line << ": failed: " << what << std::endl;
  std::abort();
}
#define CHECK(...) check(static_cast<bool>(__VA_ARGS__), #__VA_ARGS__, __LINE__)

std::string printed(const Value& value) {
  std::ostringstream out;
  out << value;
  return out.str();
}

template <class Expected>
Expected thrown(const std::function<void()>& action, int line) {
  try {
    action();
  } catch (const Expected& error) {
    return error;
  } catch (const std::exception& other) {
    check(false, std::string("the wrong class for: ") + other.what(), line);
  }
  check(false, "nothing was thrown", line);
  std::abort();
}
#define THROWN(Expected, ...) thrown<Expected>([&] { static_cast<void>(__VA_ARGS__); }, __LINE__)

bool says(const std::exception& error, const std::string& part) {
  return std::string(error.what()).find(part) != std::string::npos;
}

bool eventually(const std::function<bool()>& condition) {
  for (const auto end = Clock::now() + 30s; Clock::now() < end; std::this_thread::sleep_for(10ms)) {
    if (condition()) return true;
  }
  return false;
}

bool becomes_active(const Client& client, const std::string& tag, int count) {
  return eventually([&] { return client.call("active", tag).as<int>() == count; });
}

bool answers(const Client& client) {
  return eventually([&] {
    try {
      return client.function("add").timeout(1s)(1, 2).as<int>() == 3;
    } catch (const Error&) {
      return false;
    }
  });
}

// A tag that no other run has used on the shared server.
std::string new_tag() { return std::to_string(Clock::now().time_since_epoch().count()); }

void ask(const char* action) {
  std::cout << action << std::endl;
  CHECK(std::cin.get() == '\n');
}

std::string setting(const char* name) { return std::getenv(name); }

CASE(values_reach_python_as_they_were_written) {
  const std::map<std::string, std::vector<double>> joints{{"arm", {0.5, 1}}};
  const Value value =
      Dict{{"name", "robot"},    {"joints", joints},     {1, tuple(true, nullptr)},      {"nested", list(list())},
           {"most", UINT64_MAX}, {"raw", Bytes{"\xff"}}, {"maybe", std::optional<int>()}};
  CHECK(client.call("describe", value).as<std::string>() ==
        "{'name': 'robot', 'joints': {'arm': [0.5, 1.0]}, 1: (True, None), 'nested': [[]], "
        "'most': 18446744073709551615, 'raw': b'\\xff', 'maybe': None}");
  CHECK(printed(client.call("arguments", 1, Keyword{"k", 2.0}, "two")) == R"([(1, "two"), {"k": 2.0}])");

  const Value back = client.call("echo", value);
  CHECK(printed(back) == printed(value));
  CHECK(back["joints"].as<std::map<std::string, std::vector<double>>>() == joints);
  CHECK(back["joints"]["arm"][0].as<float>() == 0.5F);
  CHECK(!back["maybe"].as<std::optional<int>>());
  CHECK(client.function("metadata").metadata({{"run", "7"}})()["run"].as<std::string>() == "7");
}

CASE(a_value_is_never_read_as_another) {
  CHECK(says(THROWN(WrongType, Value("1").as<int>()), "expected int, got str"));
  CHECK(says(THROWN(WrongType, Value(256).as<uint8_t>()), "expected int from 0 to 255, got int 256"));
  THROWN(WrongType, Value(-1).as<uint64_t>());
  THROWN(WrongType, Value(-129).as<int8_t>());
  THROWN(WrongType, Value(UINT64_MAX).as<int64_t>());
  THROWN(WrongType, Value(1.5).as<int>());
  THROWN(WrongType, Value(1).as<bool>());
  THROWN(WrongType, Tensor(std::vector<float>{1}, {1}).data<int32_t>());
  THROWN(std::out_of_range, Value(Dict{})["k"]);
  CHECK(Value(-128).as<int8_t>() == -128);
  static_assert(!std::is_convertible_v<const float*, Value> && !std::is_convertible_v<char, Value>);
}

CASE(what_cannot_be_sent_is_refused_before_it_runs) {
  Value deep = 0;
  for (int depth = 0; depth < 30; ++depth) deep = list(deep);
  CHECK(printed(client.call("echo", deep)) == printed(deep));
  CHECK(THROWN(LimitExceeded, client.call("echo", list(deep))).ran == false);
  for (const char* text : {"\xff", "\xc0\x80", "\xed\xa0\x80", "\xe0\x80\x80", "\xf4\x90\x80\x80", "\xe4\xb8"}) {
    THROWN(UnsupportedValue, client.call("echo", text));
  }
  THROWN(UnsupportedValue, client.call("\xff"));
  THROWN(UnsupportedValue, client.call("echo", Dict{{list(), 1}}));
  THROWN(BadArgument, client.call("echo", Dict{{"k", 1}, {"k", 2}}));
  THROWN(BadArgument, client.call("add", Keyword{"a", 1}, Keyword{"a", 2}));
  CHECK(says(THROWN(BadArgument, Tensor(std::vector<float>(3), {2, 2})), "has 12 bytes, and its shape needs 16"));
  THROWN(BadArgument, Tensor::empty(DType::of<float>(), {-1}));
  THROWN(BadArgument, Tensor::empty(DType::of<float>(), {1LL << 32, 1LL << 32}));
  THROWN(BadArgument, Tensor::view(static_cast<float*>(nullptr), {1}));
  const uint8_t two = 2;
  THROWN(BadArgument, client.call("echo", Tensor::view(&two, DType::of<bool>(), {})));
}

CASE(large_values_go_both_ways) {
  std::vector<float> elements((9 << 20) / 4 + 3);
  std::iota(elements.begin(), elements.end(), 0.0F);
  const auto size = static_cast<int64_t>(elements.size());
  const auto doubled = client.call("scale", Tensor::view(elements.data(), {1, size}), 2).as<Tensor>();
  CHECK(doubled.shape() == Shape{1, size});
  CHECK(
      std::equal(elements.begin(), elements.end(), doubled.data<float>(), [](float x, float y) { return y == 2 * x; }));

  // Its tree outgrows a frame, and its body has parts of every kind.
  const std::vector<std::string> lines(6000, std::string(40, 'x'));
  const std::vector<double> numbers(120'000, 0.25);
  const std::string text(3 << 20, 't');
  const Value back = client.call("echo", list(lines, numbers, text, Bytes{text}, Tensor(lines, {2, 3000}), doubled));
  CHECK(back[0].as<std::vector<std::string>>() == lines && back[1].as<std::vector<double>>() == numbers);
  CHECK(back[2].as<std::string>() == text && back[3].as<Bytes>().data == text);
  CHECK(back[4].as<Tensor>().strings() == lines);
  CHECK(back[5].as<Tensor>().data<float>()[size - 1] == 2 * elements.back());
}

CASE(a_result_over_the_limit_did_run) {
  Options options;
  options.max_result_bytes = 1 << 20;
  const Client limited(address, options);
  const RemoteError error = THROWN(RemoteError, limited.call("arange", 1 << 20));
  CHECK(error.kind == "LimitExceeded" && error.ran == true);
  CHECK(limited.call("arange", 4).as<Tensor>().size() == 4);
}

CASE(dlpack_goes_in_and_out) {
  const auto memory = std::make_shared<std::vector<int32_t>>(std::vector<int32_t>{0, 1, 2, 3, 4, 5});
  {
    DLManagedTensor* const managed = to_dlpack(Tensor(DType::of<int32_t>(), {2, 3}, {memory, memory->data()}, 24));
    DLTensor part = managed->dl_tensor;
    CHECK(part.data == memory->data() && part.strides[0] == 3 && part.strides[1] == 1);
    const Tensor whole = from_dlpack(managed);
    CHECK(whole.bytes() == memory->data() && memory.use_count() == 2);

    const auto seen = [&](Shape shape, Shape strides, uint64_t offset) {
      part.shape = shape.data();
      part.strides = strides.data();
      part.byte_offset = offset;
      const auto back = client.call("echo", from_dlpack(part)).as<Tensor>();
      return std::vector<int32_t>(back.data<int32_t>(), back.data<int32_t>() + back.size());
    };
    CHECK(seen({3, 2}, {1, 3}, 0) == std::vector{0, 3, 1, 4, 2, 5});
    CHECK(seen({2, 2}, {3, 1}, 4) == std::vector{1, 2, 4, 5});
    CHECK(seen({2, 3}, {-3, 1}, 12) == std::vector{3, 4, 5, 0, 1, 2});
    CHECK(seen({2, 2}, {0, 1}, 0) == std::vector{0, 1, 0, 1});
    CHECK(seen({0, 3}, {7, 7}, 0).empty());
    part.device.device_type = kDLCUDA;
    THROWN(UnsupportedValue, from_dlpack(part));
#ifdef DLPACK_MAJOR_VERSION
    CHECK(from_dlpack(to_dlpack<DLManagedTensorVersioned>(whole)).bytes() == memory->data());
#endif
  }
  CHECK(memory.use_count() == 1);
}

CASE(errors_have_a_class_and_say_whether_the_call_ran) {
  const RemoteError error = THROWN(RemoteError, client.call("fail", "no"));
  CHECK(says(error, "no") && error.kind == "ConformanceError" && error.builtin == "ValueError" && error.ran == true);
  CHECK(error.traceback.find("raise ConformanceError") != std::string::npos);
  CHECK(std::string(THROWN(RemoteError, client.call("fail", "x", 5 << 20)).what()).size() >= 5 << 20);
  CHECK(THROWN(FunctionNotFound, client.call("absent")).ran == false);
  CHECK(THROWN(BadArgument, client.call("add", "one")).ran == false);
  // The refusal overtakes the body.
  CHECK(THROWN(FunctionNotFound, client.call("absent", Tensor(std::vector<float>(8 << 20), {8 << 20}))).ran == false);
  CHECK(says(THROWN(BadArgument, client.call("count", 1)), "iterate()"));
  CHECK(THROWN(BadArgument, client.function("add").iterate(1).next()).ran == true);
  CHECK(client.call("add", 1).as<int>() == 2);
}

CASE(a_timeout_ends_the_call_on_the_server_too) {
  const std::string tag = new_tag();
  CHECK(answers(client));
  CHECK(THROWN(DeadlineExceeded, client.function("sleep").timeout(500ms)(600, tag)).ran != true);
  CHECK(becomes_active(client, tag, 0));
  CHECK(THROWN(DeadlineExceeded, client.function("add").timeout(0s)(1)).ran == false);
  const auto left = client.function("time_left").timeout(100s)().as<double>();
  CHECK(left > 50 && left <= 100);
  CHECK(client.function("time_left").timeout(Seconds::max())().is<None>());
}

CASE(a_call_is_cancelled_when_asked_dropped_or_closed) {
  const std::string tag = new_tag();
  auto other = std::make_unique<Client>(address);
  const Function sleep = other->function("sleep");
  const Future asked = sleep.submit(600, tag), closed = sleep.submit(600, tag);
  std::optional<Future> dropped = sleep.submit(600, tag);
  CHECK(becomes_active(client, tag, 3) && !asked.ready(10ms));

  std::thread canceller([&] { asked.cancel(); });
  CHECK(!THROWN(Cancelled, asked.get()).ran.has_value());
  canceller.join();
  CHECK(becomes_active(client, tag, 2));
  dropped.reset();
  CHECK(becomes_active(client, tag, 1));
  other.reset();
  THROWN(Cancelled, closed.get());
  CHECK(THROWN(Cancelled, sleep(0)).ran == false);
  CHECK(becomes_active(client, tag, 0));
}

CASE(borrowed_memory_is_not_read_after_its_call_has_ended) {
  for (int round = 0; round < 10; ++round) {
    const std::vector<uint8_t> memory(16 << 20);
    const Future future = client.function("sha256").submit(Tensor::view(memory.data(), {16 << 20}));
    future.ready(round * 1ms);
  }
  CHECK(client.call("add", 1).as<int>() == 2);
}

CASE(calls_past_the_limit_wait_in_the_client) {
  Options options;
  options.max_concurrent_calls = 1;
  const Client narrow(address, options);
  const Future first = narrow.function("sleep").submit(600);
  const Future second = narrow.function("add").submit(1);
  CHECK(THROWN(DeadlineExceeded, narrow.function("add").timeout(100ms)(1)).ran == false);
  const Future older = narrow.function("add").latest().submit(2), newer = narrow.function("add").latest().submit(3);
  CHECK(THROWN(Superseded, older.get()).ran == false);
  CHECK(narrow.function("count").iterate(1).next()->as<int>() == 0 && !second.ready());
  first.cancel();
  CHECK(second.get().as<int>() == 2 && newer.get().as<int>() == 4);
}

SCENE(the_server_replaces_a_waiting_call_with_the_latest) {
  const Future blocker = client.function("sleep").submit(600);
  ask("await a running call");
  const Future older = client.function("add").latest().submit(1);
  ask("await a queued call");
  const Future newer = client.function("add").latest().submit(2);
  CHECK(THROWN(Superseded, older.get()).ran == false);
  blocker.cancel();
  CHECK(newer.get().as<int>() == 3);
}

CASE(a_generator_gives_its_items_then_its_end_or_its_error) {
  // Some of these use up the credit exactly.
  for (const int stop : {0, 1, 16, 17, 100}) {
    int expected = 0;
    for (const Value& item : client.function("count").iterate(stop)) CHECK(item.as<int>() == expected++);
    CHECK(expected == stop);
  }
  const Iteration failing = client.function("count").iterate(2, Keyword{"then_fail", true});
  CHECK(failing.next()->as<int>() == 0 && failing.next()->as<int>() == 1);
  CHECK(says(THROWN(RemoteError, failing.next()), "after 2 items"));
}

CASE(a_dropped_generator_ends_and_frees_its_unread_objects) {
  const std::string tag = new_tag();
  std::optional<Iteration> counters = client.function("counters").iterate(1000, tag);
  const auto first = counters->next()->as<Ref>();
  CHECK(eventually([&] { return client.call("active", tag).as<int>() > 1; }));
  CHECK(client.call("active", tag).as<int>() < 20);
  counters.reset();
  CHECK(becomes_active(client, tag, 1));
  CHECK(first.call("increment").as<int>() == 1);
}

CASE(a_generator_that_asks_for_it_runs_only_on_demand) {
  const std::string tag = new_tag();
  const Iteration numbers = client.function("on_demand").iterate(tag);
  for (int made = 0; made < 3; ++made) {
    std::this_thread::sleep_for(50ms);
    CHECK(client.call("active", tag).as<int>() == made);
    CHECK(numbers.next()->as<int>() == made + 1);
  }
}

SCENE(a_call_that_would_wait_for_its_own_threads_generator_is_refused) {
  const auto reel = client.call("Reel").as<Ref>();
  for (const bool is_read : {true, false}) {
    const Iteration frames = reel.function("frames").iterate();
    CHECK(!is_read || frames.next());
    CHECK(THROWN(BadArgument, reel.function("length").timeout(30s)()).ran == false);
  }
  CHECK(reel.call("length").as<int>() == 1000);
}

CASE(a_stream_is_an_argument) {
  for (const int count : {0, 300}) {
    Stream numbers;
    const Future total = client.function("total").submit(Keyword{"numbers", numbers});
    for (int number = 1; number <= count; ++number) CHECK(numbers.write(number));
    numbers.close();
    CHECK(total.get().as<int>() == count * (count + 1) / 2);
    THROWN(BadArgument, numbers.write(0));
    THROWN(BadArgument, client.function("total").submit(numbers));
  }
  Stream unused, inner;
  THROWN(BadArgument, unused.write(1));
  THROWN(BadArgument, client.call("total", unused));
  const Future total = client.function("total").submit(unused);
  THROWN(UnsupportedValue, unused.write(list(inner)));
}

CASE(a_stream_and_a_generator_take_turns_with_one_buffer) {
  Stream frames;
  const Iteration echoes = client.function("echo_each").iterate(frames);
  // Together these pass both allowances of bytes.
  std::vector<uint8_t> buffer(9 << 20);
  for (uint8_t round = 1; round <= 9; ++round) {
    buffer.back() = round;
    CHECK(frames.write(Tensor::view(buffer.data(), {9 << 20})));
    buffer.back() = 0;
    CHECK(echoes.next()->as<Tensor>().data<uint8_t>()[buffer.size() - 1] == round);
  }
  frames.close();
  CHECK(!echoes.next());
}

CASE(a_writer_is_held_back_until_its_call_ends) {
  Stream numbers;
  std::optional<Iteration> echoes = client.function("echo_each").iterate(numbers);
  std::thread writer([&] {
    for (int number = 0; numbers.write(number); ++number) CHECK(number < 100'000);
  });
  for (int number = 0; number < 100; ++number) CHECK(echoes->next()->as<int>() == number);
  std::this_thread::sleep_for(200ms);
  echoes.reset();
  writer.join();
}

CASE(a_stream_that_is_cut_off_gives_no_result) {
  std::optional<Stream> numbers(std::in_place);
  const Future cut = client.function("total").submit(*numbers);
  CHECK(numbers->write(1));
  numbers.emplace();
  THROWN(Cancelled, cut.get());

  const Future wrong = client.function("total").submit(*numbers);
  CHECK(eventually([&] { return !numbers->write("no number"); }));
  CHECK(THROWN(Error, wrong.get()).ran != false);
}

CASE(refs_stay_on_the_server_and_release_themselves) {
  const Ref stored = client.put(Tensor(std::vector<float>{1, 2}, {2}));
  client.call("fill", stored, 7);
  const auto kept = client.function("scale").keep()(stored, 2).as<Ref>();
  CHECK(kept.fetch().as<Tensor>().data<float>()[1] == 14);
  CHECK(client.call("adder", 5).as<Ref>().function()(1).as<int>() == 6);
  CHECK(Client(address).call("echo", stored).as<Tensor>().data<float>()[0] == 7);

  const std::string tag = new_tag();
  std::optional<Ref> counter = client.call("Counter", 10, tag).as<Ref>();
  const Client observer(address);
  CHECK(counter->call("increment", Keyword{"by", 2}).as<int>() == 12 && becomes_active(observer, tag, 1));
  counter.reset();
  CHECK(becomes_active(observer, tag, 0));

  counter = Client(address).call("Counter", 0, tag).as<Ref>();
  CHECK(becomes_active(observer, tag, 0));
  CHECK(THROWN(Cancelled, counter->call("increment")).ran == false);
}

CASE(calls_to_one_object_run_in_order) {
  const Function increment = client.call("Counter").as<Ref>().function("increment");
  std::vector<Future> futures;
  for (int index = 0; index < 100; ++index) futures.push_back(increment.submit());
  for (int index = 0; index < 100; ++index) CHECK(futures[index].get().as<int>() == index + 1);
}

CASE(many_threads_share_a_client) {
  const auto shared = client.call("Counter").as<Ref>();
  std::vector<std::thread> threads;
  for (int id = 0; id < 8; ++id) {
    threads.emplace_back([&, id] {
      for (int round = 0; round < 15; ++round) {
        const std::vector<int32_t> elements(50'000, id * 100 + round);
        const Future echo = client.function("echo").submit(Tensor::view(elements.data(), {50'000}));
        client.function("add").submit(1).cancel();
        shared.call("increment");
        CHECK(client.put(round).fetch().as<int>() == round);
        CHECK(client.function("count").iterate(50).next()->as<int>() == 0);
        CHECK(std::equal(elements.begin(), elements.end(), echo.get().as<Tensor>().data<int32_t>()));
      }
    });
  }
  for (std::thread& thread : threads) thread.join();
  CHECK(shared.call("increment", 0).as<int>() == 8 * 15);
}

CASE(settings_that_cannot_work_are_refused) {
  for (const char* wrong : {"", "host", "50051", "http://host:1", "host:"}) THROWN(BadArgument, Client{wrong});
  Options options;
  options.token = "secret";
  CHECK(says(THROWN(BadArgument, Client("127.example.invalid:1", options)), "in clear"));
  options.token = "secret\n";
  CHECK(!says(THROWN(BadArgument, Client(address, options)), "secret"));
  options.token = "";
  options.tls.emplace().ca = "ca.pem";
  CHECK(says(THROWN(BadArgument, Client(address, options)), "not their paths"));
}

SCENE(tls_and_a_token_admit_only_those_who_have_them) {
  Options right;
  right.token = setting("TOKEN");
  right.tls = Tls{setting("CA"), setting("CERT"), setting("KEY"), "gpubox.test"};
  const Client admitted(address, right);
  const std::string tag = new_tag();
  CHECK(admitted.call("Counter", 1, tag).as<Ref>().call("increment").as<int>() == 2);
  CHECK(becomes_active(admitted, tag, 0));

  Options token = right, name = right, roots = right, anonymous = right;
  token.token = "another";
  name.tls->server_name = "";
  roots.tls->ca = "";
  anonymous.tls->cert = anonymous.tls->key = "";
  CHECK(THROWN(Unauthenticated, Client(address, token).call("add", 1)).ran == false);
  for (const Options& wrong : {name, roots, anonymous, Options()}) {
    CHECK(THROWN(Unavailable, Client(address, wrong).call("add", 1)).ran == false);
  }
}

SCENE(the_lease_is_renewed_while_the_program_does_nothing) {
  const auto counter = client.call("Counter").as<Ref>();
  std::this_thread::sleep_for(5s);
  CHECK(counter.call("increment").as<int>() == 1);
}

SCENE(it_connects_again_after_a_restart) {
  const auto counter = client.call("Counter").as<Ref>();
  const Future running = client.function("sleep").submit(600, "running");
  CHECK(becomes_active(client, "running", 1));
  ask("kill");
  CHECK(!THROWN(OutcomeUnknown, running.get()).ran.has_value());
  std::this_thread::sleep_for(200ms);
  CHECK(THROWN(Unavailable, client.call("add", 1)).ran == false);
  ask("start");
  CHECK(answers(client));
  CHECK(THROWN(StaleRef, counter.call("increment")).ran == false);
}

SCENE(it_leaves_a_connection_that_has_gone_silent) {
  Options options;
  options.silence = 3s;
  auto wary = std::make_unique<Client>(address, options);
  const Future quiet = wary->function("sleep").submit(600, "quiet");
  CHECK(becomes_active(client, "quiet", 1) && !quiet.ready(4s));
  ask("freeze");
  const Future stuck = wary->function("echo").submit(Tensor(std::vector<float>(16 << 20), {16 << 20}));
  CHECK(says(THROWN(OutcomeUnknown, quiet.get()), "silent"));
  CHECK(THROWN(Unavailable, stuck.get()).ran == false);
  wary.reset();
  THROWN(DeadlineExceeded, client.function("add").timeout(100ms)(1));
  ask("thaw new connections");
  CHECK(answers(client));
}

}  // namespace

int main(int /*argc*/, char** argv) {
  address = argv[2];
  cases.at(argv[1])(Client(address));
}
