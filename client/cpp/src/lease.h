// What a client owns on its server, and what it has yet to give back.
#pragma once

#include <atomic>
#include <memory>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include "packcall/v1/service.pb.h"

namespace packcall::detail {

class Connection;

// It has a lock of its own, since a Ref may be destroyed anywhere.
class Lease {
 public:
  explicit Lease(std::string id) : id(std::move(id)) {}

  void release(const std::string& ref) {
    const std::lock_guard lock(mutex_);
    owed_.add_refs(ref);
  }

  void abandon(uint64_t call, uint64_t payloads_received) {
    const std::lock_guard lock(mutex_);
    v1::AbandonedCall& abandoned = *owed_.add_abandoned();
    abandoned.set_number(call);
    abandoned.set_payloads_received(payloads_received);
  }

  // Lets a call free the newly released refs before it needs their room. They stay owed, as it may never arrive.
  void release_with(v1::Call& call) {
    const std::lock_guard lock(mutex_);
    while (sent_with_calls_ < owed_.refs_size() && call.release_size() < kMostInAMessage) {
      call.add_release(owed_.refs(sent_with_calls_++));
    }
  }

  v1::ReleaseRequest take_owed() {
    const std::lock_guard lock(mutex_);
    v1::ReleaseRequest taken;
    while (!owed_.refs().empty() && taken.refs_size() < kMostInAMessage) {
      taken.mutable_refs()->AddAllocated(owed_.mutable_refs()->ReleaseLast());
    }
    taken.mutable_abandoned()->Swap(owed_.mutable_abandoned());
    sent_with_calls_ = owed_.refs_size();
    return taken;
  }

  void owe_again(const v1::ReleaseRequest& failed) {
    const std::lock_guard lock(mutex_);
    owed_.MergeFrom(failed);
  }

  const std::string id;
  std::weak_ptr<Connection> connection;
  std::atomic<size_t> live_refs = 0;

 private:
  static constexpr int kMostInAMessage = 10'000;

  std::mutex mutex_;
  v1::ReleaseRequest owed_;
  int sent_with_calls_ = 0;
};

struct RefState {
  RefState(std::shared_ptr<Lease> owner, const v1::Ref& wire)
      : lease(std::move(owner)), id(wire.id()), type_name(wire.type_name()) {
    ++lease->live_refs;
  }
  RefState(const RefState&) = delete;
  RefState& operator=(const RefState&) = delete;
  ~RefState() {
    lease->release(id);
    --lease->live_refs;
  }

  // Another client may use a ref without owning it.
  std::string id_for(const Lease& user) const { return &user == lease.get() ? id : lease->id + '/' + id; }

  const std::shared_ptr<Lease> lease;
  const std::string id, type_name;
};

}  // namespace packcall::detail
