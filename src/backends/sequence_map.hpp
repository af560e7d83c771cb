// Where the positions of packed sequences lie, and how they move when gaps are opened between them.
// GPU kernels compile this file too, so it includes no standard header.
#pragma once

namespace faltung {

/// The sequences along one axis. Whatever the offsets hold, every answer lies from 0 to `length`.
struct Segments {
  const int* offsets = nullptr;  ///< Are not read if there is just one.
  int count = 1;
  long long length = 0;
  long long stride = 1;  ///< The axis has a position for every so many that the offsets count.

  /// The start of the one past the last is the length.
  [[nodiscard]] constexpr long long start(int segment) const {
    if (segment == 0) return 0;
    if (segment == count) return length;
    const long long offset = offsets[segment];
    const long long position = stride == 1 ? offset : (offset + stride - 1) / stride;
    return position < 0 ? 0 : position < length ? position : length;
  }

  /// The last one that starts at or before a position, on an axis with a gap after each.
  [[nodiscard]] constexpr int find(long long position, long long gap = 0) const {
    int low = 0;
    for (int high = count; high - low > 1;) {
      const int middle = low + (high - low) / 2;
      (start(middle) + middle * gap <= position ? low : high) = middle;
    }
    return low;
  }
};

/// Says where each position of a gathered tensor comes from. Three kinds of tensor take part:
///
///   packed   |a a a a|b b|            `lead` = 2, `gap` = 3
///   history  |A A|  |B B|             a row for each sequence
///   joined   |A A a a a a 0|B B b b|
struct SequenceMap {
  enum class Kind : unsigned char {
    join,     ///< The joined tensor, from the packed one and the history.
    pack,     ///< The packed tensor, from the joined one.
    history,  ///< The history, from the joined tensor.
    ends,     ///< Each sequence's last `lead` positions, from the packed tensor and the history.
  };

  struct Source {
    enum class From : unsigned char { zero, tensor, history };

    From from = From::zero;
    long long row = 0;
    long long position = 0;
    /// At least so many positions, from this one on, have sources that follow one another.
    long long run = 1;
  };

  Kind kind = Kind::join;
  Segments segments;  ///< Of the packed tensor. With just one, each of its rows is a sequence.
  long long lead = 0;
  long long gap = 0;
  bool has_history = false;
  bool replicates = false;  ///< Without a history, the first position stands in for it.

  [[nodiscard]] constexpr long long joined_length() const {
    return lead + segments.length + (segments.count - 1) * gap;
  }

  [[nodiscard]] constexpr Source source_of(long long row, long long position) const {
    if (kind == Kind::pack) {
      const int segment = segments.find(position);
      return {Source::From::tensor, row, position + lead + segment * gap,
              segments.start(segment + 1) - position};
    }
    if (kind == Kind::join) {
      const int segment = segments.find(position, gap);
      return packed(row, segment, position - segment * gap - lead);
    }
    const int segment = segments.count > 1 ? static_cast<int>(row) : 0;
    if (kind == Kind::ends) {
      return packed(row - segment, segment, segments.start(segment + 1) - lead + position);
    }
    return {Source::From::tensor, row - segment, segments.start(segment) + segment * gap + position,
            lead - position};
  }

 private:
  /// What a segment has at a position of the packed tensor.
  [[nodiscard]] constexpr Source packed(long long row, int segment, long long position) const {
    const long long start = segments.start(segment);
    const long long end = segments.start(segment + 1);
    if (position >= end || position < start - lead) return {};
    if (position >= start) return {Source::From::tensor, row, position, end - position};
    if (has_history) {
      return {Source::From::history, row + segment, position - start + lead, start - position};
    }
    return replicates ? Source{Source::From::tensor, row, start} : Source{.run = start - position};
  }
};

}  // namespace faltung
