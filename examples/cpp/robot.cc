// A robot's 30 Hz loop, which keeps its rate through a restart of its server. docs/cpp.md says how to build it.
//
//   packcall serve examples/policy/app.py
//   robot 127.0.0.1:50051 [SECONDS]
#include <packcall/client.h>

#include <array>
#include <chrono>
#include <cmath>
#include <deque>
#include <iomanip>
#include <iostream>
#include <optional>
#include <string>
#include <thread>
#include <vector>

namespace {

using namespace std::chrono_literals;
using Point = std::array<float, 2>;

constexpr int kRate = 30;
constexpr int kSide = 224;

// Stands in for a camera that sees a red block. The tensor owns its pixels, since a call can outlast its tick.
packcall::Tensor take_picture(Point block) {
  std::vector<uint8_t> pixels(size_t{kSide} * kSide * 3);
  pixels[(static_cast<size_t>(block[0] * kSide) * kSide + static_cast<size_t>(block[1] * kSide)) * 3] = 255;
  return {std::move(pixels), {kSide, kSide, 3}};
}

// A Policy object on the server, made again whenever the server has lost it. Nothing here waits.
class RemotePolicy {
 public:
  explicit RemotePolicy(const std::string& address) : client_(address) {}

  // Sends what the robot sees now, and returns the newest move that has come since the last tick.
  std::optional<Point> tick(const packcall::Tensor& picture, Point position) {
    if (!step_) connect();
    if (step_) {
      const packcall::Dict frames{{"left", picture}, {"right", picture}, {"overhead", picture}};
      const packcall::Tensor state(std::vector(position.begin(), position.end()), {2});
      steps_.push_back(step_->submit(frames, state, packcall::Keyword{"prompt", "go to the red block"}));
    }
    std::optional<Point> move;
    for (; !steps_.empty() && steps_.front().ready(); steps_.pop_front()) {
      if (const std::optional<packcall::Value> answer = take(steps_.front())) {
        const auto velocity = answer->as<packcall::Tensor>();
        move = {velocity.data<float>()[0], velocity.data<float>()[1]};
      }
    }
    return move;
  }

 private:
  void connect() {
    if (!making_) making_ = client_.function("Policy").timeout(2s).submit("robot-1");
    if (!making_->ready()) return;
    if (const std::optional<packcall::Value> policy = take(*making_)) {
      step_ = policy->as<packcall::Ref>().function("step").latest().timeout(500ms);
      steps_.clear();
      std::cout << "has a new policy" << std::endl;
    }
    making_.reset();
  }

  // Other errors, such as a bad argument or an exception in the policy, are bugs and end the program.
  std::optional<packcall::Value> take(const packcall::Future& future) {
    try {
      return future.get();
    } catch (const packcall::StaleRef&) {
      step_.reset();
    } catch (const packcall::Error& error) {
      using packcall::Code;
      const bool is_passing = error.code == Code::kSuperseded || error.code == Code::kDeadlineExceeded ||
                              error.code == Code::kUnavailable || error.code == Code::kOutcomeUnknown;
      if (!is_passing) throw;
    }
    return std::nullopt;
  }

  packcall::Client client_;
  std::optional<packcall::Future> making_;
  std::optional<packcall::Function> step_;
  std::deque<packcall::Future> steps_;
};

void drive(const std::string& address, int seconds) {
  RemotePolicy policy(address);
  const Point block{0.75F, 0.25F};
  Point position{0.1F, 0.9F};
  int moves = 0;
  const auto start = std::chrono::steady_clock::now();
  for (int tick = 1; tick <= seconds * kRate; ++tick) {
    // With no fresh answer, the arm holds still.
    if (const std::optional<Point> move = policy.tick(take_picture(block), position)) {
      position = {position[0] + (*move)[0], position[1] + (*move)[1]};
      ++moves;
    }
    if (tick % kRate == 0) {
      const float distance = std::hypot(block[0] - position[0], block[1] - position[1]);
      std::cout << std::exchange(moves, 0) << " moves in " << kRate << " ticks, " << std::fixed << std::setprecision(2)
                << distance << " from the block" << std::endl;
    }
    std::this_thread::sleep_until(start + tick * packcall::Seconds(1) / kRate);
  }
}

}  // namespace

int main(int argc, char** argv) {
  try {
    drive(argc > 1 ? argv[1] : "127.0.0.1:50051", argc > 2 ? std::stoi(argv[2]) : 60);
  } catch (const std::exception& error) {
    std::cerr << "error: " << error.what() << '\n';
    return 1;
  }
}
