// Recovers an edge filter from its effect on noise, by gradient descent.
#include <algorithm>
#include <array>
#include <cstdio>
#include <cstdlib>
#include <faltung/faltung.hpp>
#include <random>
#include <vector>

int main() {
  const faltung::Dims image_sizes{8, 1, 32, 32};  // Batch, channels, height, width.
  const faltung::Dims filter_sizes{1, 1, 3, 3};
  const faltung::ConvOptions options{.padding = "same"};
  constexpr std::size_t kPixels = 8 * 32 * 32;
  const auto image = [&](const auto& values) {
    return faltung::Tensor::view(values.data(), image_sizes);
  };
  const auto filter = [&](const auto& values) {
    return faltung::Tensor::view(values.data(), filter_sizes);
  };

  std::vector<float> noise(kPixels);
  std::mt19937 engine(std::random_device{}());
  std::generate(noise.begin(), noise.end(),
                [&] { return std::normal_distribution<float>()(engine); });

  const std::array<float, 9> sobel{1, 0, -1, 2, 0, -2, 1, 0, -1};
  std::vector<float> edges(kPixels);
  faltung::conv({.x = image(noise), .w = filter(sobel), .y = image(edges)}, options);

  std::array<float, 9> guess{};
  std::array<float, 9> gradient{};
  std::vector<float> error(kPixels);
  float loss = 0;
  for (int step = 0; step < 30; ++step) {
    faltung::conv({.x = image(noise), .w = filter(guess), .y = image(error)}, options);
    loss = 0;
    for (std::size_t i = 0; i < kPixels; ++i) {
      error[i] -= edges[i];
      loss += error[i] * error[i] / kPixels;
    }
    faltung::conv_backward({.x = image(noise), .dy = image(error), .dw = filter(gradient)},
                           options);
    for (std::size_t i = 0; i < guess.size(); ++i) guess[i] -= 0.5F * gradient[i] / kPixels;
  }

  std::printf("mean squared error %.1e, with the filter\n", loss);
  for (std::size_t i = 0; i < guess.size(); ++i)
    std::printf("%6.2f%s", guess[i], i % 3 == 2 ? "\n" : "");
  return loss < 1e-8F ? EXIT_SUCCESS : EXIT_FAILURE;
}
