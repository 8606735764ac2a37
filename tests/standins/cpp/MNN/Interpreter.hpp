// A stand-in for MNN's debug callbacks.
#pragma once
#include <MNN/Tensor.hpp>
#include <functional>
#include <string>

namespace MNN {
struct OperatorInfo {
    std::string kind;
    const std::string& type() const { return kind; }
};
using TensorCallBackWithInfo = std::function<bool(const std::vector<Tensor*>&, const OperatorInfo*)>;
}  // namespace MNN
