#pragma once

#include <cstddef>
#include <list>
#include <mutex>
#include <optional>
#include <unordered_map>
#include <utility>
#include <vector>

#include "support/fork.hpp"

namespace faltung {

/// A thread-safe map of bounded size, which drops the entry that was used longest ago.
template <class Key, class Value, class Hash = std::hash<Key>>
class LruCache {
 public:
  explicit LruCache(std::size_t capacity) : capacity_(capacity) {}

  std::optional<Value> find(const Key& key) {
    const std::scoped_lock lock(mutex_);
    const auto found = entries_.find(key);
    if (found == entries_.end()) return std::nullopt;
    order_.splice(order_.begin(), order_, found->second.place);
    return found->second.value;
  }

  /// Returns the value that is kept: the earlier one, if another thread was first.
  Value insert(const Key& key, Value value) { return put(key, std::move(value), false); }
  void assign(const Key& key, Value value) { put(key, std::move(value), true); }

  void erase(const Key& key) {
    const std::scoped_lock lock(mutex_);
    const auto found = entries_.find(key);
    if (found == entries_.end()) return;
    order_.erase(found->second.place);
    entries_.erase(found);
  }

  [[nodiscard]] std::vector<Key> keys() const {
    const std::scoped_lock lock(mutex_);
    std::vector<Key> all;
    for (const Key* key : order_) all.push_back(*key);
    return all;
  }

  [[nodiscard]] std::size_t size() const {
    const std::scoped_lock lock(mutex_);
    return entries_.size();
  }

  void clear() {
    const std::scoped_lock lock(mutex_);
    entries_.clear();
    order_.clear();
  }

 private:
  struct Entry {
    Value value;
    typename std::list<const Key*>::iterator place;
  };

  Value put(const Key& key, Value value, bool replace) {
    const std::scoped_lock lock(mutex_);
    const auto [entry, fresh] = entries_.try_emplace(key);
    if (fresh) entry->second.place = order_.insert(order_.begin(), &entry->first);
    if (fresh || replace) entry->second.value = std::move(value);
    Value kept = entry->second.value;
    if (entries_.size() > capacity_) {
      entries_.erase(entries_.find(*order_.back()));
      order_.pop_back();
    }
    return kept;
  }

  mutable ForkSafeMutex mutex_;
  std::size_t capacity_;
  std::unordered_map<Key, Entry, Hash> entries_;
  std::list<const Key*> order_;  // Most recently used first.
};

}  // namespace faltung
