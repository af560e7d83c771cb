// A decoding step. A tile takes a sample's state, oldest first, and then its new positions.
#include "backends/cpu/families/causal/decode.hpp"

#include "backends/cpu/families/causal/tile.hpp"

namespace faltung::cpu {
namespace {

constexpr int64_t kTileElements = 4 << 10;

template <class S>
class Decoder {
 public:
  Decoder(const Decode& decode, DType dtype) : decode_(decode), dtype_(dtype) {}

  void operator()(const DecodePointers& pointers, const Context& context) const {
    share_tasks(ceil_div(decode_.channels, shape_.channels), context, [&](Tasks& tasks) {
      const CausalTile<S> x(shape_);
      const CausalTile<S> y(shape_);
      const CausalFilters<S> filters(shape_);
      while (const auto block = tasks.next())
        run(pointers, *block * shape_.channels, x, y, filters);
    });
  }

 private:
  void run(const DecodePointers& pointers, int64_t first, const CausalTile<S>& x,
           const CausalTile<S>& y, const CausalFilters<S>& filters) const {
    const int64_t channels = std::min<int64_t>(shape_.channels, decode_.channels - first);
    const int64_t length = decode_.length;
    const int64_t held = decode_.state_length;
    const Activation activation = decode_.silu ? Activation::Kind::silu : Activation::Kind::none;
    const auto sequence = [&](void* data, const Decode::Strides& strides, int64_t row) {
      if (data == nullptr) return Sequence();
      return Sequence{Elements{data, {dtype_}} + (row * strides.outer + first * strides.channel),
                      strides.channel, strides.position};
    };
    filters.load(sequence(pointers.w, decode_.w, 0),
                 sequence(pointers.bias, {0, decode_.bias_stride, 0}, 0), channels);

    for (int64_t sample = 0; sample < decode_.batch; ++sample) {
      if (const int64_t row = decode_.row_of(pointers, sample); row < 0) {
        y.clear(0, length);
      } else {
        const Sequence state = sequence(pointers.state, decode_.state, row);
        const int64_t oldest = decode_.oldest(pointers, sample);
        x.load(state, channels, oldest, held - oldest, 0);
        x.load(state, channels, 0, oldest, held - oldest);
        x.load(sequence(pointers.x, decode_.x, sample), channels, 0, length, held);
        for (int64_t c = 0; c < channels; c += shape_.lanes) {
          loops_.filter(x.strip(length), filters.forward(c / shape_.lanes, activation),
                        x.at(c, held - (decode_.taps - 1)), y.at(c, 0));
        }
        const int64_t next = pointers.counts != nullptr && held > 0 ? (oldest + length) % held : 0;
        x.store(state, channels, next, held - next, length);
        x.store(state, channels, 0, next, length + held - next);
      }
      y.store(sequence(pointers.y, decode_.y, sample), channels, 0, length, 0);
    }
  }

  Decode decode_;
  DType dtype_;
  int lanes_ = current_processor().lanes(dtype_);
  int64_t positions_ = decode_.state_length + decode_.length;
  CausalShape shape_{
      .pixels = true,
      .lanes = lanes_,
      .taps = decode_.taps,
      .channels =
          round_up(std::clamp<int64_t>(kTileElements / positions_, 1, decode_.channels), lanes_),
      .positions = positions_};
  CausalLoops<S> loops_ = causal_loops<S>();
};

}  // namespace

DecodeFunction decoder_for(const Decode& decode, DType dtype) {
  if (dtype == DType::f64) return Decoder<double>(decode, dtype);
  return Decoder<float>(decode, dtype);
}

}  // namespace faltung::cpu
