// The C++ side of cpp.py. Each line of input is "add CALLS" or "echo CALLS", and is answered with each call's seconds.
#include <packcall/client.h>

#include <chrono>
#include <cstring>
#include <iostream>
#include <numeric>

namespace {

// As in workloads.py, making the input, checking the result and freeing it are outside the timed part.
template <class Call>
packcall::Value timed(const Call& call) {
  const auto start = std::chrono::steady_clock::now();
  packcall::Value result = call();
  std::cout << packcall::Seconds(std::chrono::steady_clock::now() - start).count() << ' ';
  return result;
}

}  // namespace

int main(int /*argc*/, char** argv) {
  const packcall::Client client(argv[1]);
  const packcall::Function add = client.function("add"), echo = client.function("echo");
  std::vector<uint32_t> words(16 << 20);
  std::iota(words.begin(), words.end(), 0);
  const auto sent = packcall::Tensor::view(words.data(), packcall::DType::of<float>(), {16 << 20});

  std::string workload;
  for (int calls = 0; std::cin >> workload >> calls; std::cout << std::endl) {
    while (calls-- > 0) {
      if (workload == "add") {
        if (timed([&] { return add(1, 2); }).as<int>() != 3) return 1;
        continue;
      }
      for (size_t at = 0; at < words.size(); at += 1024) ++words[at];
      const auto back = timed([&] { return echo(sent); }).as<packcall::Tensor>();
      if (back.shape() != sent.shape() || std::memcmp(back.data<float>(), words.data(), sent.byte_size()) != 0)
        return 1;
    }
  }
}
