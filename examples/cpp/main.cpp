// Run the package that export.py wrote on any number of samples of any lengths.
//
//     main model.pt2 3,1,5 2 4,0,7,1
//
// Each argument after the package is one batch, given as the lengths of its samples.

#include <ATen/ATen.h>
#include <torch/csrc/inductor/aoti_package/model_package_loader.h>

#include <iostream>
#include <sstream>
#include <string>
#include <vector>

constexpr int64_t kFeatures = 4;

struct Sample {
  at::Tensor points;  // [length, kFeatures]
  float weight;
};

// The flat form of BatchedDict(points=Ragged(...), weight=...): keys in order, a Ragged as values and then lengths.
std::vector<at::Tensor> collate(const std::vector<Sample>& samples) {
  std::vector<at::Tensor> points;
  std::vector<int64_t> lengths;
  std::vector<float> weights;
  for (const Sample& sample : samples) {
    points.push_back(sample.points);
    lengths.push_back(sample.points.size(0));
    weights.push_back(sample.weight);
  }
  return {at::cat(points), at::tensor(lengths), at::tensor(weights)};
}

std::vector<Sample> make_samples(const std::string& lengths) {
  std::vector<Sample> samples;
  std::istringstream stream(lengths);
  for (std::string item; std::getline(stream, item, ',');) {
    const int64_t length = std::stoll(item), number = samples.size();
    samples.push_back({(at::arange(length * kFeatures).view({length, kFeatures}) + number).sin(), number + 1.0f});
  }
  return samples;
}

void print(const std::string& key, const at::Tensor& tensor) {
  const at::Tensor flat = tensor.flatten();
  std::cout << key;
  for (int64_t i = 0; i < flat.numel(); ++i) std::cout << ' ' << flat[i].item<float>();
  std::cout << '\n';
}

int main(int argc, char** argv) {
  if (argc < 3) {
    std::cerr << "usage: " << argv[0] << " PACKAGE LENGTH[,LENGTH...]...\n";
    return 2;
  }
  torch::inductor::AOTIModelPackageLoader model(argv[1]);
  std::cout.precision(9);
  for (int i = 2; i < argc; ++i) {
    const std::vector<at::Tensor> outputs = model.run(collate(make_samples(argv[i])));
    print("scores", outputs[0]);
    print("peak", outputs[1]);
  }
}
