// Working memory for activations.
#pragma once

#include <memory>
#include <new>
#include <stdexcept>

#include "kernels.h"

namespace inferry {

constexpr Index divide_up(Index a, Index b) { return (a + b - 1) / b; }
constexpr Index round_up(Index a, Index b) { return divide_up(a, b) * b; }

inline void require(bool condition, const char* message) {
  if (!condition) throw std::invalid_argument(message);
}

// Aligned memory that grows to the largest size asked of it. Growing loses the contents.
class Scratch {
 public:
  template <class T>
  T* reserve(Index count) {
    const size_t bytes = count * sizeof(T);
    if (bytes > capacity_) {
      *this = Scratch();
      data_.reset(::operator new(bytes, kAlignment));
      capacity_ = bytes;
    }
    return static_cast<T*>(data_.get());
  }

 private:
  static constexpr std::align_val_t kAlignment{kLine};
  struct Free {
    void operator()(void* data) const { ::operator delete(data, kAlignment); }
  };
  std::unique_ptr<void, Free> data_;
  size_t capacity_ = 0;
};

// Rows of floats. The width is a multiple of 32, and whoever writes a row fills its padding with
// zeros, so no kernel has a ragged edge.
class Tensor {
 public:
  float* row(Index index) const { return data_ + index * width_; }
  Index rows() const { return rows_; }
  Index width() const { return width_; }

  // Stands for the caller's array, until `unbind`.
  void bind(float* data, Index rows, Index width) {
    require(width % kGroup == 0, "an array's width must be a multiple of 32");
    data_ = data, rows_ = rows, width_ = width, bound_ = true;
  }
  void unbind() {
    if (bound_) data_ = nullptr, rows_ = width_ = 0, bound_ = false;
  }

  // Prepares the tensor to be written.
  void reshape(Index rows, Index width) {
    if (bound_) return require(rows == rows_ && width == width_, "an output has the wrong shape");
    data_ = memory_.reserve<float>(rows * width), rows_ = rows, width_ = width;
  }

 private:
  Scratch memory_;
  float* data_ = nullptr;
  Index rows_ = 0, width_ = 0;
  bool bound_ = false;
};

}  // namespace inferry
