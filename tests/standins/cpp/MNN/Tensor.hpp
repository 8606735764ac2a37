// A stand-in for the part of MNN's Tensor that npupack.hpp uses.
#pragma once
#include <vector>

namespace MNN {
struct Tensor {
    std::vector<int> dim;
    std::vector<float> values;

    explicit Tensor(std::vector<int> shape) : dim(shape), values(elementSize(), -99) {}
    Tensor(const Tensor* like, int) : Tensor(like->dim) {}
    int getDimensionType() const { return 0; }
    int elementSize() const { return dim[0] * dim[1] * dim[2] * dim[3]; }
    int length(int axis) const { return dim[axis]; }
    void setLength(int axis, int length) { dim[axis] = length; }
    template <typename T>
    T* host() {
        return values.data();
    }
    void copyFromHostTensor(const Tensor* other) { values = other->values; }
    void copyToHostTensor(Tensor* other) const { other->values = values; }
};
}  // namespace MNN
