#pragma once

#include <sys/mman.h>

#include <cstdlib>
#include <memory>
#include <new>

namespace packcall::detail {

// Memory for a tensor's elements, which is not cleared.
inline std::shared_ptr<void> allocate(size_t size) {
  constexpr size_t kDLPackAlignment = 256;
  constexpr size_t kHugePage = 2 << 20;
  const bool is_large = size >= 2 * kHugePage;
  void* memory = nullptr;
  if (posix_memalign(&memory, is_large ? kHugePage : kDLPackAlignment, size) != 0) throw std::bad_alloc();
#ifdef MADV_HUGEPAGE
  // Faulting small pages in takes longer than filling them.
  if (is_large) madvise(memory, size, MADV_HUGEPAGE);
#endif
  return {memory, std::free};
}

}  // namespace packcall::detail
